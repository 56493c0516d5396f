"""Which of the ways to read a folder is the one that was meant: a format that was found, masks, or class folders."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from convolva.data.formats import accounting, class_folders, label_csv, label_lists, labelme, mask_images
from convolva.data.formats.catalogue import Format
from convolva.data.formats.tree import Tree
from convolva.data.outlines import as_wanted
from convolva.data.records import OUTLINED, Dataset, Finding, LabelKind, some_of
from convolva.errors import InputError


def choose(tree: Tree, found: dict[Format, Dataset], failures: dict[Format, InputError]) -> Dataset:
    kind, column, failure = tree.wanted.kind, tree.wanted.label_column, next(iter(failures.values()), None)
    if kind in OUTLINED:
        return _with_outlines(tree, list(found.values()), failure)
    if column:
        if with_it := [dataset for form, dataset in found.items() if form.columns]:
            return _fullest(with_it, kind)
        raise failure or InputError(
            f"{tree.source}: no table both has a column {column!r} and names its labelled images. "
            "Call the column of their file names 'image'"
        )
    datasets = list(found.values())
    read = [file for dataset in datasets for file in dataset.files.labels]
    has_classes = any(form.classes for form in failures) or any(one.kind == "labels" for one in datasets)
    if kind == "labels" and not has_classes and (folders := _classes_instead(tree, read)):
        return folders
    if not datasets:
        # Where label files are broken, the folders that their images happen to be in must not pass for classes.
        if failure:
            raise failure
        if kind != "labels" and tree.is_folder and (masks := mask_images.find(tree)):
            return mask_images.read(tree, masks)
        return _read_folders(tree, read)
    return _rival_folders(tree, chosen := _fullest(datasets, kind), read) or chosen


def _with_outlines(tree: Tree, datasets: list[Dataset], failure: InputError | None) -> Dataset:
    """Polygons, or else masks. A table that was given in place of a folder says which images, and their splits."""
    if outlined := [dataset for dataset in datasets if dataset.kind == tree.wanted.kind]:
        return _fullest(outlined, tree.wanted.kind)
    listed = datasets[0].samples if datasets and not tree.is_folder else ()
    if (tree.is_folder or listed) and (masks := mask_images.find(tree, listed)):
        return as_wanted(mask_images.read(tree, masks, listed), tree.wanted.kind)
    if datasets:  # which the task then refuses, and says what they suit
        return _fullest(datasets, None)
    raise failure or InputError(
        mask_images.on_pickles(tree)
        or f"{tree.source}: there are no masks or polygons here. The mask of images/a.jpg belongs in masks/a.png"
    )


def _read_folders(tree: Tree, read: list[Path]) -> Dataset:
    """`read` is the label files that are known to be something else than the classes."""
    try:
        if not (images := class_folders.find(tree)):
            raise _unrecognised(tree)
        dataset = class_folders.read(tree, images)
    except InputError as error:
        raise next(iter(tree.problems.values()), None) or _with_suspects(tree, error) from None
    doubts = accounting.unread_labels(tree, [*read, *dataset.files.labels], dataset.samples)
    return replace(dataset, findings=(*doubts, *dataset.findings))


def _with_suspects(tree: Tree, error: InputError) -> InputError:
    """Where there seem to be no labels, a file that was passed over is the likely cause."""
    if pickled := mask_images.on_pickles(tree):
        return InputError(pickled)
    if not tree.is_folder or not (unread := accounting.unread_files(tree, ())):
        return error
    doubt = next(accounting.unread_labels(tree, ()), None)
    return InputError(doubt.message if doubt else f"{error}. Not recognised as labels: {some_of(unread)}")


def _classes_instead(tree: Tree, read: list[Path]) -> Dataset | None:
    try:
        folders = _read_folders(tree, read)
    except InputError:
        return None
    return folders if len(folders.names) > 1 else None


def _rival_folders(tree: Tree, chosen: Dataset, read: list[Path]) -> Dataset | None:
    """Class folders, where the label files are about a few of their images, or may be about something else."""
    few, table = 2 * len(chosen.samples) < len(tree.images), chosen.format in (label_csv.NAME, label_lists.NAME)
    if not tree.is_folder or not (few or table) or not (folders := _classes_instead(tree, read)):
        return None
    if len(folders.samples) > 2 * len(chosen.samples) and set(chosen.names) <= set(folders.names):
        return folders
    file = chosen.files.labels[0]
    if table and not label_csv.outranks(tree, chosen, folders):
        doubt = f"{file} gives the images other classes ({some_of(chosen.names)}). To use those, give that file"
    elif chosen.format == labelme.NAME and not tree.wanted.kind and len(folders.samples) > 4 * len(chosen.samples):
        doubt = f"only {len(chosen.samples):,} of the images have a LabelMe file, such as {file}. A --task learns those"
    else:
        return None
    return replace(folders, findings=(Finding("doubt", doubt, (str(file),)), *folders.findings))


def _fullest(datasets: list[Dataset], kind: LabelKind | None) -> Dataset:
    """The kind that is wanted, else boxes and points; then most of the images; given splits; the order of `FORMATS`."""
    wanted = [dataset for dataset in datasets if dataset.kind == kind]
    rivals = wanted or [dataset for dataset in datasets if dataset.kind != "labels"] or datasets
    sizes = [sum(bool(sample.instances or sample.labels) for sample in dataset.samples) for dataset in rivals]
    full = [dataset for dataset, size in zip(rivals, sizes, strict=True) if size >= max(sizes) / 2]
    return max(full, key=lambda dataset: any(sample.split for sample in dataset.samples))


def _unrecognised(tree: Tree) -> InputError:
    suffix = tree.source.suffix.lower()
    if tree.source.is_dir():
        cause = "there are no images or labels in this folder"
    elif suffix in accounting.SPREADSHEETS:
        return InputError(f"{tree.source}: save this spreadsheet as CSV UTF-8, and give that file")
    elif suffix in (".zip", ".tar", ".tgz", ".7z", ".rar"):
        return InputError(f"{tree.source}: unpack this archive, and give the folder")
    else:
        cause = "this is not a label file that Convolva knows"
    return InputError(
        f"{tree.source}: {cause}. Give a folder with a folder of images for each class, "
        "images with their masks, or labels as CSV (with a header row), Pascal VOC, COCO, YOLO, "
        "LabelMe, CVAT, Label Studio, VIA, DeepLabCut, SLEAP or IDX"
    )
