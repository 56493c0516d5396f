"""Files that say which images are in which split: `train.txt`, VOC's `ImageSets`, or one list of `file split`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convolva.data.files import split_mentioned, split_named
from convolva.data.formats.columns import SPLIT_COLUMNS, whole_number
from convolva.data.formats.image_lists import ImageList, Line, is_table, locate, names_in, read_list
from convolva.data.formats.reading import glimpse, read_json
from convolva.data.formats.table import Table, first_rows, parse_table
from convolva.data.formats.tree import Tree, others_than, shared_start
from convolva.data.records import Finding, Sample, Split, counted, some_of
from convolva.errors import InputError

# What the numbers mean in the lists of these names: CUB-200's and CelebA's. Elsewhere they could be folds.
_CODES: dict[str, dict[int | None, Split]] = {
    "train_test_split": {1: "train", 0: "test"},
    "list_eval_partition": {0: "train", 1: "val", 2: "test"},
}
_USUAL_WORDS = re.compile(
    r"train(ing)?|val(id(ation)?)?|test(ing)?|list|im(a?g)e?|file|name|id|set|split|data|s\b|[\W\d_]"
)

Samples = Mapping[Path | None, Sample]  # by their images


@dataclass(frozen=True)
class Listed:
    samples: list[Sample]
    files: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class _List:
    file: Path
    entries: Sequence[tuple[str, Sample | None, Split]]  # each name as it is written, and its image
    index: Path | None = None  # that says which image each of its numbers is

    @property
    def found(self) -> list[tuple[Sample, Split]]:
        return [(sample, split) for _, sample, split in self.entries if sample]


def is_called_split(file: Path) -> bool:
    """`test.txt` and `test_list.txt` are; `test_errors.txt` is not."""
    return bool(split_mentioned(file.stem)) and not _other_words(file)


def in_image_sets(file: Path) -> bool:
    return file.parent.parent.name.lower() == "imagesets"


def is_called_labels(file: Path) -> bool:
    return bool(re.search("label|list_attr", file.stem.lower()))


def follow(
    tree: Tree, samples: list[Sample], read: Collection[Path], aliases: Mapping[str, Path], masks: bool = False
) -> Listed:
    """The samples in the splits that the lists give them. Lists do not overrule a validation split that they have.

    VOC has lists of their own for `masks`.
    """
    if not tree.is_folder:
        return Listed(samples)
    by_image: Samples = {sample.image: sample for sample in samples if isinstance(sample.image, Path)}
    classes = any(sample.labels for sample in samples)
    found = (_read(tree, file, by_image, aliases, classes) for file in others_than(read, _candidates(tree, masks)))
    lists = [one for one in found if one]
    listed = _apply(lists, samples)
    indices = [one.index for one in lists if one.index and one.file in listed.files]
    repeats = _repeats(tree, others_than([*read, *listed.files], tree.ending(".txt")), by_image) if classes else []
    return replace(listed, files=[*listed.files, *indices, *repeats])


def _apply(lists: Sequence[_List], samples: list[Sample]) -> Listed:
    if _are_folds(lists):
        names = [one.file for one in lists]
        message = f"{some_of(names)} are several ways to split the same images, so none is used; keep the lists of one"
        return Listed(samples, names, [Finding("split", message, tuple(map(str, names)))])
    if any(sample.split == "val" for sample in samples):
        agreeing = [one.file for one in lists if all(sample.split == split for sample, split in one.found)]
        return Listed(samples, agreeing)
    splits: dict[str, list[Split]] = defaultdict(list)
    for one in sorted(lists, key=lambda one: _is_trainval(one.file)):
        for sample, split in one.found:
            if split not in splits[sample.name] and not (_is_trainval(one.file) and "val" in splits[sample.name]):
                splits[sample.name].append(split)
    roots = {_root(one) for one in lists if any(split == "train" for _, split in one.found)}
    kept, unlisted = list[Sample](), list[str]()
    for sample in samples:
        if sample.name in splits:
            kept += [replace(sample, split=split) for split in splits[sample.name]]
        elif sample.split != "test" and any(Path(sample.name).parts[: len(root)] == root for root in roots):
            unlisted.append(sample.name)
        else:
            kept.append(sample)
    return Listed(kept, [one.file for one in lists], list(_findings(lists, unlisted)))


def _are_folds(lists: Sequence[_List]) -> bool:
    """Whether there are several lists of training images, and an image of one is held out by another list."""
    lists = [one for one in lists if not _is_trainval(one.file)]
    training = {frozenset(sample.name for sample, split in one.found if split == "train") for one in lists} - {
        frozenset()
    }
    held_out = {sample.name for one in lists for sample, split in one.found if split != "train"}
    return len(training) > 1 and any(names & held_out for names in training)


def _candidates(tree: Tree, masks: bool) -> list[Path]:
    """VOC also has lists for its other challenges, and for each class."""
    files = [file for file in tree.surroundings if file.suffix.lower() in (".txt", ".lst", ".csv", ".tsv", ".json")]
    files = [file for file in files if file.suffix.lower() != ".json" or split_named(file.stem)]
    challenges = {file.parent.name.lower() for file in files if in_image_sets(file)}
    ours = "segmentation" if masks and "segmentation" in challenges else "main"
    files = [file for file in files if not in_image_sets(file) or file.parent.name.lower() == ours]
    exact = {file.parent for file in files if split_named(file.stem)}
    named = [file for file in files if split_mentioned(file.stem) and file.parent not in exact]
    # `pets_test.txt` is a split beside `pets_train.txt`.
    others = Counter((file.parent, _other_words(file)) for file in named)
    lists = {file for file in named if is_called_split(file) or others[file.parent, _other_words(file)] > 1}
    lists |= {file for file in files if re.search("split|partition", file.stem.lower())} - set(named)
    return [file for file in files if is_table(file) or split_named(file.stem) or file in lists]


def _other_words(file: Path) -> str:
    return _USUAL_WORDS.sub("", file.stem.lower())


def _read(tree: Tree, file: Path, samples: Samples, aliases: Mapping[str, Path], classes: bool) -> _List | None:
    """`classes` is whether the samples have classes, and not boxes or keypoints."""
    split = split_mentioned(file.stem)
    if file.suffix.lower() == ".json":
        return _from_json(tree, file, samples, split) if split and classes else None
    if from_table := _from_table(tree, file, samples, aliases, classes):
        return from_table
    if not split and is_table(file):
        return _of_all_splits(_as_list(tree, file), samples) if file.stem.lower() in _CODES else None
    if lines := read_list(tree, file, aliases):
        return _of_one_split(lines, samples, split, classes) if split else _of_all_splits(lines, samples)
    empty = not names_in(glimpse(file).decode("utf-8-sig", "ignore"))
    return _List(file, []) if empty and split_named(file.stem) else None


def _from_table(tree: Tree, file: Path, samples: Samples, aliases: Mapping[str, Path], classes: bool) -> _List | None:
    """Beside classes, a table with further columns may be what really has the labels."""
    try:
        start = tree.parsed(first_rows, file) if is_table(file) else None
    except InputError:
        return None
    if not start or start.image_column is None or start.split_column is None or (classes and _has_more(start)):
        return None
    records = tree.parsed(parse_table, file).records(tree)
    entries = [(name, samples.get(locate(tree, name, file, aliases)), split) for name, split, _ in records if split]
    one = _List(file, entries)
    return one if one.found else None


def _as_list(tree: Tree, file: Path) -> ImageList:
    """A table of images and numbered splits."""
    table = tree.parsed(parse_table, file)
    column = table.column(*SPLIT_COLUMNS) if table.has(*SPLIT_COLUMNS) else int(table.image_column == 0)
    lines = [Line(row.line, name, locate(tree, name, file), (row[column],)) for name, _, row in table.records(tree)]
    return ImageList(file, None, table.header, lines)


def _from_json(tree: Tree, file: Path, samples: Samples, split: Split) -> _List | None:
    """Food-101's: the images of each class. Whatever else it says may be labels that are not read."""
    if not re.match(rb'[^{]{0,8}\{\s*"[^"]+"\s*:\s*\[\s*"', glimpse(file)):
        return None
    try:
        pairs = [(name, written) for name, some in read_json(file).items() for written in some]
        found = [(name, written, samples.get(locate(tree, written, file))) for name, written in pairs]
    except (InputError, TypeError, AttributeError):
        return None
    one = _List(file, [(written, sample, split) for _, written, sample in found])
    return one if one.found and all(sample.labels == (name,) for name, _, sample in found if sample) else None


def _of_one_split(lines: ImageList, samples: Samples, split: Split, classes: bool) -> _List | None:
    """A name may be followed by its class. Beside boxes, `cat_train.txt` would then be about that class alone."""
    one = _List(lines.file, [(line.written, samples.get(line.image), split) for line in lines.lines], lines.index)
    exact = split_named(lines.file.stem)
    if not one.found or not ((exact and not classes) or _repeats_classes(lines, samples)):
        return None
    return one if exact or 2 * len(one.found) >= len(one.entries) else None


def _of_all_splits(lines: ImageList, samples: Samples) -> _List | None:
    codes, entries = _CODES.get(lines.file.stem.lower(), {}), []
    for line in lines.lines:
        if not (split := codes.get(whole_number(word := " ".join(line.words))) or split_named(word)):
            if codes:
                raise InputError(f"{lines.file}, line {line.number}: {word!r} is no split; write train, val or test")
            return None
        entries.append((line.written, samples.get(line.image), split))
    one = _List(lines.file, entries, lines.index)
    return one if one.found else None


def _repeats(tree: Tree, files: Iterable[Path], samples: Samples) -> list[Path]:
    """Lists of labels that say no more than is known, as CUB-200's do beside its class folders."""
    lists = filter(None, (read_list(tree, file) for file in files if is_called_labels(file)))
    return [file for one in lists if one.lines[0].words and _repeats_classes(one, samples) for file in one.files]


def _repeats_classes(lines: ImageList, samples: Samples) -> bool:
    """Whether what follows the names, if anything does, is the samples' classes: as words, or as numbers."""
    pairs = {(samples[line.image].labels, line.words) for line in lines.lines if line.words and line.image in samples}
    return len(pairs) == len({labels for labels, _ in pairs if labels}) == len({words for _, words in pairs})


def _findings(lists: Sequence[_List], unlisted: Sequence[str]) -> Iterable[Finding]:
    for one in lists:
        if not one.entries:
            yield Finding("split", f"{one.file} is empty, so it sets no images aside", (str(one.file),))
        if absent := tuple(written for written, sample, _ in one.entries if not sample):
            message = f"listed in {one.file}, but not among the labelled images: {counted(len(absent), 'name')}"
            yield Finding("unlabelled", message, absent)
    if unlisted:
        files = some_of([one.file for one in lists], most=6)
        message = f"left out for being in no list ({files}): {counted(len(unlisted), 'image')}"
        yield Finding("split", message, tuple(unlisted))


def _root(one: _List) -> tuple[str, ...]:
    """The folder whose images a list speaks for."""
    return one.file.parts[: shared_start(one.file.parts, *(Path(sample.name).parts for sample, _ in one.found))]


def _has_more(table: Table) -> bool:
    return any(
        name for column, name in enumerate(table.header) if column not in (table.image_column, table.split_column)
    )


def _is_trainval(file: Path) -> bool:
    return "trainval" in file.stem.lower()
