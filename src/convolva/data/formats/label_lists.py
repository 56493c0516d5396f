"""Lists of images with their classes, as Caffe, CUB-200 and Oxford Pets have them, or with CelebA's attributes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from convolva.data.formats import label_csv
from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import truth
from convolva.data.formats.image_lists import ImageList, Line, names_in, read_key, read_list
from convolva.data.formats.reading import read_text
from convolva.data.formats.split_lists import in_image_sets, is_called_labels, is_called_split
from convolva.data.formats.table import Row, Table
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset, some_of

NAME = "label list"

_KEYS = ("classes.txt", "synset_words.txt", "synsets.txt", "labels.txt")


def find(tree: Tree) -> list[Path]:
    files = [file for file in tree.ending(".txt") if not in_image_sets(file)]  # VOC has one for each class
    if tree.is_folder:
        files = [file for file in files if is_called_labels(file) or is_called_split(file)]
    elif files and label_csv.find(tree):
        return []
    lists = _lists(tree, files)
    if column := tree.wanted.label_column:
        lists = [one for one in lists if _table(one, {}).chosen_columns(column)]
    lines = [line for one in lists for line in one.lines if line.words]
    if not any(map(_attributes, lists)) and (not _are_classes(lines) or (tree.is_folder and _repeat_folders(lines))):
        return []
    return tree.without_repeats([one.file for one in lists])


def read(tree: Tree, files: list[Path]) -> Dataset:
    lists = _lists(tree, files)
    collector = Collector(tree, NAME, [file for one in lists for file in one.files])
    for one in [one for one in lists if _has_placeholders(tree, one, lists)]:
        message = f"{one.file} gives every image {one.lines[0].words[0]}, which is taken as a placeholder, not a class"
        collector.note("format", f"{message}. To score those images as that class, give that file", one.file)
        lists.remove(one)
    lines = [line for one in lists if not _attributes(one) for line in one.lines]
    names = _names(collector, files[0].parent, lines)
    return label_csv.read_tables(collector, [_table(one, names) for one in lists])


def _lists(tree: Tree, files: Iterable[Path]) -> list[ImageList]:
    """Those in which most images are followed by something."""
    lists = (read_list(tree, file) for file in files)
    return [one for one in lists if one and 2 * sum(bool(line.words) for line in one.lines) > len(one.lines)]


def _has_placeholders(tree: Tree, one: ImageList, lists: Sequence[ImageList]) -> bool:
    """Caffe needs a number on every line, so the list of a test split whose labels are withheld has 0 throughout."""
    alike = len(one.lines) > 2 and {line.words for line in one.lines} in ({("0",)}, {("-1",)})
    return alike and len(lists) > 1 and tree.split_of(one.file) == "test"


def _attributes(one: ImageList) -> tuple[str, ...]:
    """The names of several columns of 1 and 0 or -1. A header may have none for the column of images."""
    words = one.lines[0].words
    ticks = 1 < len(words) <= len(one.header) and all(truth(word) is not None for word in words)
    return one.header[-len(words) :] if ticks else ()


def _class_of(words: Sequence[str]) -> str:
    """The first of several numbers, or all the words of a name."""
    return " ".join(words if any(map(str.isalpha, "".join(words))) else words[:1])


def _are_classes(lines: Sequence[Line]) -> bool:
    """Classes recur, as measurements do not. Further numbers must follow from the first, as a box's corners do not."""
    kinds = {line.words for line in lines}
    return 1 < len(kinds) == len(set(map(_class_of, kinds))) < 0.9 * len(lines)


def _repeat_folders(lines: Sequence[Line]) -> bool:
    """Whether each class has a folder to itself, and adds no name to it. Then the data is class folders."""
    folders, users = defaultdict(list), defaultdict(set)
    for name, folder in {(_class_of(line.words), line.image.parent) for line in lines if line.image}:
        folders[name].append(set(folder.parts))
        for part in folder.parts:
            users[part].add(name)
    own = {name: {part for part in set.intersection(*some) if users[part] == {name}} for name, some in folders.items()}
    return all(name in parts for name, parts in own.items()) or all(name.isdecimal() and own[name] for name in own)


def _names(collector: Collector, folder: Path, lines: Sequence[Line]) -> dict[str, str]:
    """Of classes that go by number: from a key in the folder, or else from how the names of their images begin."""
    numbers = {_class_of(line.words) for line in lines} - {""}
    if not numbers or not all(map(str.isdecimal, numbers)):
        return {}
    for key in (folder / name for name in _KEYS):
        if not key.is_file() or (is_called_labels(key) and read_list(collector.tree, key)):
            continue
        listed = names_in(read_text(key))
        first = 0 if "0" in numbers else 1 if str(len(listed)) in numbers else None  # or it could be either
        names = read_key(key) or ({} if first is None else {str(n): name for n, name in enumerate(listed, first)})
        if numbers <= names.keys():
            collector.files[key] = None
            return names
    starts = {
        (_class_of(line.words), re.sub(r"[\W_]*\d*$", "", Path(line.written).stem)) for line in lines if line.words
    }
    if not len(starts) == len(numbers) == len({start for _, start in starts if start}):
        return {}
    pairs = some_of([f"{number} is {start}" for number, start in sorted(starts)])
    collector.note("format", f"the classes have only numbers, and are named as their images' names begin: {pairs}")
    return dict(starts)


def _table(one: ImageList, names: dict[str, str]) -> Table:
    attributes, rows = _attributes(one), []
    for line in one.lines:
        cells = line.words if attributes else [names.get(name := _class_of(line.words), name)]
        rows.append(Row(line.number, (line.written, *cells)))
    return Table(one.file, " ", (Row(0, ("image", *(attributes or ["label"]))), *rows), 1)
