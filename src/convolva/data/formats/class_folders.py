"""A folder for each class, with or without folders for the splits."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path

from convolva.data.files import is_clutter, is_image, split_mentioned, split_named
from convolva.data.formats.collector import Collector
from convolva.data.formats.masks import masks_in
from convolva.data.formats.reading import clean
from convolva.data.formats.tree import Tree, others_than, shared_start
from convolva.data.records import Dataset, Sample, Split, counted
from convolva.errors import InputError

NAME = "class folders"

_TO_LABEL = "To give them classes in a browser: convolva label FOLDER --out labels.csv"
_NOT_CLASSES = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "masks", "labels", "annotations"}

Parts = tuple[str, ...]
Places = dict[Parts, tuple[Split | None, str]]  # the split and the class of each folder that has a class


def find(tree: Tree) -> list[Path]:
    return [file for file in tree.files if is_image(file)] if tree.is_folder else []


def read(tree: Tree, images: list[Path]) -> Dataset:
    depth, found = len(tree.folder.parts), tree.once(masks_in)
    masks = found.certain
    images = others_than(masks, images)
    on_masks = masks and f"{masks[0]} looks like a segmentation mask, as {counted(len(masks), 'image')} do"
    sizes = Counter(image.parts[depth:-1] for image in images)
    places = _without_foreign_splits(_with_one_spelling(_places(sizes)))
    if {name.lower() for _, name in places.values()} <= _NOT_CLASSES:
        raise InputError(
            f"{tree.source}: there are images here ({len(images):,}) but no labels. Put each class in a "
            "folder of its own, or add labels as CSV, Pascal VOC, COCO, YOLO or a labelling tool's export. "
            + (f"{on_masks}; --task semantic or --task segment learns those" if masks else _TO_LABEL)
        )
    collector = Collector(tree, NAME)
    if masks:
        collector.mentioned.update(masks)
        collector.note("masks", f"{on_masks}. They are left out of the classes", *masks)
    if found.likely:
        message = f"{found.likely[0]} looks like the segmentation mask of a photo of its name, not like one of a class"
        message += f", as {counted(len(found.likely), 'image')} do. --task semantic or --task segment learns such masks"
        collector.note("doubt", message, *found.likely)
    for image in images:
        if place := places.get(image.parts[depth:-1]):
            collector.add(Sample(str(image), image, (place[1],), split=place[0]))
    if doubtful := _named_like_splits({name for _, name in places.values()}):
        cure = "a split has a folder for each class, as in test/cat/1.jpg"
        collector.note("split", f"taken as classes, not splits: {', '.join(doubtful)}; {cure}")
    for folder in _empty_classes(tree.folder, places, {*sizes, *(mask.parts[depth:-1] for mask in masks)}):
        collector.note("skipped", f"{folder} has no images, so it is not a class", folder)
    return collector.dataset("labels")


def _places(sizes: Counter[Parts]) -> Places:
    folders = [folder for folder in sizes if folder]
    if not folders:
        return {}
    # Archives wrap everything in a folder or two.
    wrapping = min(shared_start(*folders), max(map(len, folders)) - 1)
    inside = {folder: folder[wrapping:] for folder in folders if len(folder) > wrapping}
    if repeats := _repeating(inside):
        return _beside_repeats(inside, repeats)
    split = {folder: place for folder, parts in inside.items() if (place := _split_and_class(parts))}
    # `train` among `bus` and `car` is a class. It is a split where it has a class, and the layout is mostly splits.
    named = any(split_named(parts[0]) for parts in inside.values())
    several = len({where for where, name in split.values() if name}) > 1
    labelled = {folder: (where, clean(name)) for folder, (where, name) in split.items() if name}
    beside = [parts for folder, parts in inside.items() if folder not in split]
    mostly = sum(sizes[folder] for folder in split) > sum(sizes[folder] for folder in inside) / 2
    if (named or several) and mostly and (labelled or not beside):
        return dict(labelled)
    return {folder: (None, clean(parts[0])) for folder, parts in inside.items()}


def _repeating(inside: dict[Parts, Parts]) -> set[str]:
    """Folders that hold nothing but the classes beside them once more, as `test` or `backup` do beside `cat`."""
    classes = {parts[0].casefold() for parts in inside.values() if len(parts) == 1 and not split_mentioned(parts[0])}
    below = defaultdict(set)
    for top, *rest in inside.values():
        below[top].add(rest[0].casefold() if rest else "")
    return {
        top
        for top, names in below.items()
        if names <= classes - {top.casefold()} and (len(names) > 1 or split_named(top) in ("val", "test"))
    }


def _beside_repeats(inside: dict[Parts, Parts], repeats: set[str]) -> Places:
    """A repeat is a split if it is named as one, and is otherwise left out."""
    splits = {top: split for top in repeats if (split := split_mentioned(top))}
    places: Places = {}
    for folder, (top, *rest) in inside.items():
        if top in splits:
            places[folder] = splits[top], clean(rest[0])
        elif top not in repeats:
            places[folder] = "train" if splits else None, clean(top)
    return places


def _split_and_class(parts: Parts) -> tuple[Split, str] | None:
    for position, part in enumerate(parts):
        if split := split_named(part) if position else split_mentioned(part):
            below = list(parts[position + 1 :])
            # `seg_train/seg_train/sea` and `train/images/sea`, but not `train/train`, which may be a class.
            while len(below) > 1 and (below[0] == part or below[0].lower() == "images"):
                del below[0]
            return split, next(iter(below or parts[:position]), "")
    return None


def _with_one_spelling(places: Places) -> Places:
    """`test/Cat` is the class of `train/cat`, unless training has both."""
    spellings = defaultdict(set)
    for split, name in places.values():
        if split == "train":
            spellings[name.casefold()].add(name)
    trained = {folded: min(names) for folded, names in spellings.items() if len(names) == 1}
    return {folder: (split, trained.get(name.casefold(), name)) for folder, (split, name) in places.items()}


def _without_foreign_splits(places: Places) -> Places:
    """Competitions keep their unlabelled images in a single folder, such as `test/unknown`."""
    names = defaultdict(set)
    for split, name in places.values():
        names[split].add(name)
    trained = names.get("train")
    foreign = {split for split, own in names.items() if trained and len(own) == 1 and not own & trained}
    return {folder: place for folder, place in places.items() if place[0] not in foreign}


def _named_like_splits(classes: set[str]) -> list[str]:
    """`test`, and `train_ok` beside `test_ok`; but not a lone `train`, which is a vehicle, or `test positive`."""
    mentions = {name: split for name in classes if (split := split_mentioned(name))}
    several = len(set(mentions.values())) > 1
    return sorted(name for name in mentions if several or split_named(name) in ("val", "test"))


def _empty_classes(root: Path, places: Places, filled: set[Parts]) -> list[Path]:
    used = {folder[:length] for folder in filled for length in range(len(folder) + 1)}
    parents = {
        folder[:-1]
        for folder, (split, name) in places.items()
        if split in (None, "train") and clean(folder[-1]) == name
    }
    return sorted(
        child
        for parent in parents
        for child in root.joinpath(*parent).iterdir()
        if not child.is_symlink()
        and child.is_dir()
        and not is_clutter(child.name)
        and (*parent, child.name) not in used
    )
