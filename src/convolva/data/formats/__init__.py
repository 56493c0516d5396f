"""Label formats, recognised without a flag. A new one is a module with `find` and `read`, and a line in `FORMATS`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from convolva.data.formats import box_csv, class_folders, coco, deeplabcut, idx, label_csv, point_csv, voc, yolo
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset, Finding
from convolva.errors import InputError


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    find: Callable[[Tree], list[Path]]  # its label files, if there are any
    read: Callable[[Tree, list[Path]], Dataset]


FORMATS = tuple(
    Format(module.NAME, module.find, module.read)
    for module in (coco, yolo, voc, deeplabcut, box_csv, point_csv, idx, label_csv, class_folders)
)


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Read a folder or a label file. Of several formats in one folder, the fullest is used, and a finding says so."""
    tree = Tree(Path(path).expanduser())
    datasets: list[Dataset] = []
    failures: list[InputError] = []
    for form in FORMATS:
        if files := form.find(tree):
            try:
                datasets.append(form.read(tree, files))
            except InputError as error:
                if form.name == class_folders.NAME and (datasets or failures):
                    continue
                failures.append(error)
    # Where label files are broken, folders such as `images` and `masks` must not pass for classes instead.
    datasets = [dataset for dataset in datasets if not failures or dataset.format != class_folders.NAME]
    if not datasets:
        raise next(iter(failures + tree.problems), _unrecognised(tree))
    chosen = _fullest(datasets)
    notes = [Finding("format", f"not used: {problem}") for problem in failures + tree.problems]
    if others := [other.format for other in datasets if other is not chosen and other.format != class_folders.NAME]:
        message = f"{tree.source} also has labels as {' and '.join(others)}; the {chosen.format} labels are used"
        notes.append(Finding("format", f"{message}. To use others, give their file or folder"))
    elif len(datasets) > 1 and chosen.kind == "labels":
        notes.append(Finding("format", f"the {chosen.format} labels are used, not the names of the folders"))
    return replace(chosen, findings=(*notes, *chosen.findings))


def _fullest(datasets: list[Dataset]) -> Dataset:
    """Boxes and points before classes; then most of the pictures; then given splits; then the order of `FORMATS`."""
    located = [dataset for dataset in datasets if dataset.kind != "labels"] or datasets
    most = max(len(dataset.samples) for dataset in located)
    full = [dataset for dataset in located if len(dataset.samples) >= most / 2]
    return max(full, key=lambda dataset: any(sample.split for sample in dataset.samples))


def _unrecognised(tree: Tree) -> InputError:
    suffix = tree.source.suffix.lower()
    if tree.source.is_dir():
        cause = "there are no pictures or labels in this folder"
    elif suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        return InputError(f"{tree.source}: save this spreadsheet as CSV UTF-8, and give that file")
    elif suffix in (".zip", ".tar", ".tgz", ".7z", ".rar"):
        return InputError(f"{tree.source}: unpack this archive, and give the folder")
    else:
        cause = "this is not a label file that Convolva knows"
    return InputError(
        f"{tree.source}: {cause}. Give a folder with a folder of pictures for each class, "
        "or labels as CSV (with a header row), Pascal VOC, COCO, YOLO, DeepLabCut or IDX"
    )
