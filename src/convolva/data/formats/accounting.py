"""Every file in the folder is an image, a label file, known clutter or unused, and what is unused is named."""

from __future__ import annotations

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from convolva.data.files import IMAGE_SUFFIXES, is_image
from convolva.data.formats.reading import EXCERPT_BYTES, glimpse
from convolva.data.formats.table import first_rows
from convolva.data.formats.tree import UPLOAD_PREFIX, Tree, name_key, others_than
from convolva.data.records import Dataset, Finding, Inventory, Sample, counted, some_of
from convolva.errors import InputError

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

# Papers and code that come with a data set, and what tools leave beside their exports.
_PAPERWORK = re.compile(
    r"(read[ _-]?me|licen[cs]e|copying|citation|changelog|authors)(\W.*)?|.*\.(md|rst|pdf|py|ipynb|sh|cache|xmp|aae)"
    r"|(.*\.)?(md5|sha\d+|checksum)(sum)?s?(\.txt)?|obj\.data|notes\.json|labelmap\.txt|label_config\.xml",
    re.IGNORECASE,
)
_OPAQUE = (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar", ".mp4", ".mov", ".avi", ".mkv", ".dcm", ".html", ".log")
_ENOUGH = 3  # images that a file has to name
_MOST_OPENED = 200  # files that are looked into
_WORD = re.compile(r"[^\s,;|\"'<>=:/\\\[\]{}]+")
_CELL = re.compile(r"[^\r\n\t,;|\"<>/\\]+")


def accounted(tree: Tree, dataset: Dataset) -> Dataset:
    """With its inventory, and findings on the unused files that have none yet."""
    if not tree.is_folder:
        return dataset
    images = [sample.image for sample in dataset.samples if isinstance(sample.image, Path)]
    others = others_than([*dataset.files.labels, *images], (file for file in tree.files if not is_image(file)))
    unused = [file for file in others if not _PAPERWORK.fullmatch(file.name)]
    named = {name for finding in dataset.findings for name in finding.files}
    by_suffix = defaultdict(list)
    for file in unused:
        if str(file) not in named:
            by_suffix[file.suffix.lower()].append(str(file))
    findings = [Finding("unused", f"not used: {some_of(files)}", tuple(files)) for files in by_suffix.values()]
    clutter = (*tree.walk.clutter, *others_than(unused, others))
    count = len(others_than([*dataset.files.labels, *others], tree.files))
    files = Inventory(dataset.files.labels, count, clutter, tuple(unused))
    return replace(dataset, findings=(*dataset.findings, *findings, *tree.walk.findings), files=files)


def unread_files(tree: Tree, read: Sequence[Path]) -> list[Path]:
    return others_than(read, (file for file in tree.files if not (is_image(file) or _PAPERWORK.fullmatch(file.name))))


def unread_labels(tree: Tree, read: Sequence[Path], samples: Sequence[Sample] = ()) -> Iterator[Finding]:
    """Files that may hold the real labels of these samples, or of any image: by their content, or by their names."""
    files = [file for file in unread_files(tree, read) if file.suffix.lower() not in _OPAQUE or _is_called_labels(file)]
    if not files or not tree.images:
        return
    stems = {name_key(Path(one.name).stem) for one in samples} or {name_key(image.stem) for image in tree.images}
    enough, classes = min(_ENOUGH, (len(stems) + 1) // 2), {name_key(name) for one in samples for name in one.labels}
    sidecars = [file for file in files if _is_text(file) and not stems.isdisjoint(_cores(file))]
    if len(sidecars) >= enough:
        message = (
            f"{sidecars[0]} is named after an image, as {counted(len(sidecars), 'file')} are, but is not read as "
            "labels. If they are the labels, export them as COCO, Pascal VOC, YOLO or CSV"
        )
        yield Finding("doubt", message, tuple(map(str, sidecars)))
    for file in sorted(others_than(sidecars, files), key=lambda file: len(file.parts))[:_MOST_OPENED]:
        text = name_key(_text(file))
        if _named(text, stems) >= (1 if file in tree.problems else enough) and not _is_ours(file, text):
            yield Finding(
                "doubt", f"{file} names the images, but is not read as labels. {_cure(tree, file)}", (str(file),)
            )
        elif _is_called_labels(file) and not _lists(text, classes):
            yield Finding("doubt", f"{file} is named like labels, but is not read. {_cure(tree, file)}", (str(file),))


def _cores(file: Path) -> set[str]:
    """The image that `x.jpg.json`, `x_annotations.json` or `gt_x.txt` would be about."""
    stem = _stem(name_key(file.stem))
    return {stem, *re.findall(r"^(.+)[_.-][^\W\d_]+$", stem), *re.findall(r"^[^\W\d_]+[_.-](.+)$", stem)}


def _is_called_labels(file: Path) -> bool:
    return bool(re.search(r"(label|annot|ground.?truth).*\.(csv|tsv|json|xml|xlsx?|ods)(\.gz)?$", file.name.lower()))


def _lists(text: str, classes: set[str]) -> bool:
    """Whether it is only a key to the classes."""
    return len(text) < 300 * len(classes) + 500 and 2 * sum(name in text for name in classes) > len(classes)


def _stem(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if f".{suffix}" in IMAGE_SUFFIXES else name


def _is_text(file: Path) -> bool:
    """Cameras leave raw files beside their JPEGs."""
    return file.suffix.lower() in (".txt", ".json", ".xml", ".csv", ".tsv", ".yaml", ".pts", ".geojson", ".mat", ".npy")


def _text(file: Path) -> str:
    if file.suffix.lower() not in (".xlsx", ".ods"):
        return glimpse(file).decode("utf-8-sig", "replace")
    try:
        with zipfile.ZipFile(file) as archive:
            parts = [name for name in archive.namelist() if re.search(r"(sharedStrings|sheet1|content)\.xml$", name)]
            return "".join(archive.open(part).read(EXCERPT_BYTES).decode(errors="replace") for part in parts)
    except (OSError, zipfile.BadZipFile):
        return ""


def _named(text: str, stems: set[str]) -> int:
    """How many of the images a text names. Small numbers alone count only where it has most of the images'."""
    spellings = f"{text}\n{UPLOAD_PREFIX.sub('', unquote(text))}"
    words = {word.strip() for pattern in (_WORD, _CELL) for word in pattern.findall(spellings)}
    named = {_stem(word) for word in words if not re.fullmatch(r"[\d.]{1,4}|\w{1,2}", word)} & stems
    numbered = {word.lstrip("0") for word in words} & {stem.lstrip("0") for stem in stems}
    return max(len(named), len(numbered) * (len(numbered) > max(0.7 * min(len(stems), 1000), 5)))


def _is_ours(file: Path, text: str) -> bool:
    """What `predict` wrote, or a model's record of its training."""
    return file.name in ("training.json", "metrics.csv") or bool(
        re.match(r"image,.*,(error(,\"?score_|(,unfamiliar)?\r?\n)|total\r?\n)", text)
    )


def _cure(tree: Tree, file: Path) -> str:
    if file in tree.problems:
        return str(tree.problems[file])
    if file.suffix.lower() in SPREADSHEETS:
        return "If it has them, save it as CSV UTF-8"
    if file.suffix.lower() in (".csv", ".tsv"):
        try:
            table = tree.parsed(first_rows, file)
        except InputError as error:
            return str(error)
        if columns := [name for column, name in enumerate(table.header) if name and column != table.image_column]:
            return f"If it has the classes, say which column with --label-column: {some_of(columns, most=12)}"
    return "If it has them, save it as a CSV file with the columns image and label, or export it as COCO"
