"""YOLO: a text file for each image, with fractions of its size, and a YAML file of names and splits."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from convolva.data.files import Walk, is_image, split_mentioned
from convolva.data.formats.collector import Collector, two_versions
from convolva.data.formats.image_lists import names_in
from convolva.data.formats.reading import clean, glimpse, read_bytes, read_text
from convolva.data.formats.tree import UPLOAD_PREFIX, Tree, above, others_than, path_parts
from convolva.data.formats.yolo_rows import Schema, instances_in, keypoint_shape, read_rows
from convolva.data.records import Dataset, Split, counted, some_of
from convolva.errors import InputError

NAME = "YOLO"

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_CONFIGS = "data.yaml", "dataset.yaml"
_NAMES = re.compile(rb"(?m)(^|[{,\r])[^\w\r\n]{0,16}(names|nc)\W{0,4}:")
_NULLS = "null", "~", "None"
_SIXTH = "a sixth number, such as a confidence or a track's id, is ignored"
_COMPARED = 5000  # rows, whose lengths tell polygons from keypoints
_ROW = re.compile(rb"\W*\d+(\.0*)?([\s,]+-?[\d.,]+(e-?\d+)?){4}")
_SPLIT_KEYS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def find(tree: Tree) -> list[Path]:
    """The YAML file; without one, some label files."""
    if configs := [file for file in tree.ending(".yaml", ".yml") if tree.parsed(_parse, file)]:
        return [min(configs, key=lambda file: (len(file.parts), file.stem not in ("data", "dataset"), file))]
    if not tree.is_folder:
        return []
    texts = tree.ending(".txt")
    stems = {image.stem for image in tree.images} if texts else set()
    namesakes = [
        file for file in texts if file.stem in stems or (UPLOAD_PREFIX.match(file.stem) and tree.namesakes(file.stem))
    ]
    namesakes = namesakes or [file for image in tree.images[:20] if (file := _label_file(image))]  # given `images`
    return [file for file in namesakes[:: 1 + len(namesakes) // 100] if _ROW.match(glimpse(file)[:200])]


def read(tree: Tree, files: list[Path]) -> Dataset:
    config_file = files[0] if files[0].suffix.lower() != ".txt" else _config_above(tree)
    collector = Collector(tree, NAME, [config_file] if config_file else [])
    config = (config_file and tree.parsed(_parse, config_file)) or {}
    nearby = {} if config_file else _listed_names(collector)
    schema = _schema(config_file, config) if config_file else next(iter(nearby.values()), Schema({}))
    if not config_file and not schema.classes:
        _refuse_lost_config(tree)
    if not schema.classes:
        collector.note("format", f"{tree.source} has no names in data.yaml or classes.txt, so classes go by number")
    elif nameless := [number for number, name in schema.classes.items() if not name]:
        collector.note(
            "format", f"{next(iter(collector.files))} has no name for class {some_of(nameless)}, which goes by number"
        )
    splits = _listed_splits(collector, config_file, config) if config_file == files[0] else {}
    long_rows: list[list[float]] = []
    uploads = _uploads(collector)
    for split, images in (splits or {None: tree.images}).items():
        for image, file in _labelled(collector, images, split, uploads).items():
            own = (nearby[folder] for folder in (file.parents if file and len(nearby) > 1 else ()) if folder in nearby)
            rows = _add(collector, image, file, split, next(own, schema))
            long_rows += [row for row in rows if len(row) > 6 and len(long_rows) < _COMPARED]
    _note_orphans(collector)
    if not schema.keypoints and (shape := keypoint_shape(long_rows)):
        raise InputError(
            f"{config_file or tree.source}: its rows look like boxes with keypoints, not like polygons. "
            f"Add the line 'kpt_shape: {shape}' to data.yaml; --task detect then learns the boxes alone"
        )
    return collector.dataset("points" if schema.keypoints else "boxes", schema.keypoints, schema.mirror)


def _add(
    collector: Collector, image: Path, file: Path | None, split: Split | None, schema: Schema
) -> list[list[float]]:
    """Add an image, and return the rows of its label file."""
    if file is None:
        collector.add_located(image, split, [], "fractions")
        return []
    collector.files[file] = None
    try:
        instances = instances_in(file, rows := read_rows(file), schema)
    except InputError as error:
        collector.leave_out("bad-label", image, str(error))
        return []
    collector.add_located(image, split, instances, "fractions")
    collector.tally(_SIXTH, "row", image, sum(len(row) == 6 for row in rows.values()))
    return list(rows.values())


def _note_orphans(collector: Collector) -> None:
    """Label files whose images are gone, or were renamed without them."""
    stems = {image.stem for image in collector.tree.images}
    for file in others_than(collector.files, collector.tree.ending(".txt")):
        if file.stem not in stems and _ROW.match(glimpse(file)[:200]):
            collector.leave_out("bad-label", file, "it has YOLO labels, but there is no image of its name")


def _refuse_lost_config(tree: Tree) -> None:
    """Notepad saves `data.yaml.txt`."""
    for file in tree.files:
        if file.name.lower() in _CONFIGS:
            raise InputError(f"{file}: there is no line 'names:' with the classes; add one")
        if re.match(r"data(set)?$|.*\.ya?ml\b", file.name.lower()) and _NAMES.search(glimpse(file)):
            raise InputError(f"{file}: if this has the names of the YOLO classes, call it data.yaml; or else remove it")


def _parse(file: Path) -> dict[str, Any] | None:
    if not _NAMES.search(glimpse(file)):
        return None
    import yaml

    try:
        config = yaml.load(read_bytes(file), yaml.BaseLoader)  # everything as text: `no` and `007` are names
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: this is not valid YAML ({' '.join(str(error).split())})") from error
    return config if isinstance(config, dict) and ("names" in config or {"nc", "train"} <= config.keys()) else None


def _config_above(tree: Tree) -> Path | None:
    """Given `valid` or `valid/images` of a data set, the names are a level or two up."""
    folders = above(tree.folder), above(above(tree.folder))
    files = (folder / name for folder in folders for name in _CONFIGS)
    return next((file for file in files if file.is_file() and tree.parsed(_parse, file)), None)


def _listed_names(collector: Collector) -> dict[Path, Schema]:
    """By the folder of each file of names, the likeliest first. labelImg writes one into every folder."""
    files = [file for file in collector.tree.surroundings if file.name in _NAME_FILES or file.suffix == ".names"]
    schemas: dict[Path, Schema] = {}
    for file in sorted(files, key=lambda file: (*_NAME_FILES, file.name).index(file.name)):
        if not schemas or (file.parent not in schemas and file.name == "classes.txt"):
            schemas[file.parent] = Schema(dict(enumerate(map(clean, read_text(file).strip().splitlines()))))
            collector.files[file] = None
    return schemas


def _schema(file: Path, config: dict[str, Any]) -> Schema:
    try:
        names = config.get("names") or []
        if isinstance(names, str):
            raise TypeError("names must be a list or a map")
        classes = {
            int(key): clean(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
        count, values = map(int, config.get("kpt_shape") or (0, 3))
        mirror = tuple(map(int, config.get("flip_idx") or ())) if count else ()
        if not 0 <= count <= 10_000 or values not in (2, 3):
            raise ValueError("kpt_shape must be the number of points, and 2 or 3")
        if mirror and sorted(mirror) != list(range(count)):
            raise ValueError(f"flip_idx must have each number from 0 to {count - 1} once")
        point_names = config.get("kpt_names") or list(map(str, range(count)))
        keypoints = tuple(
            map(clean, next(iter(point_names.values())) if isinstance(point_names, dict) else point_names)
        )
        if len(set(keypoints)) != count:
            raise ValueError(f"kpt_names must have {count} different names")
    except (TypeError, ValueError) as error:
        raise InputError(f"{file}: cannot read names, kpt_shape or flip_idx ({error})") from error
    return Schema(classes, keypoints, values, mirror)


def _listed_splits(collector: Collector, file: Path, config: dict[str, Any]) -> dict[Split | None, list[Path]]:
    splits: dict[Split | None, list[Path]] = {}
    if not isinstance(base := config.get("path", ""), str):
        raise InputError(f"{file}: path must be one folder")
    for key, split in _SPLIT_KEYS.items():
        entries = config.get(key) or []
        entries = entries if isinstance(entries, list) else [entries]
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{file}: {key} must be a path, or a list of paths")
        for entry in dict.fromkeys(entry for entry in entries if entry not in _NULLS):
            if places := _places(file.parent, "" if base in _NULLS else base, entry):
                splits.setdefault(split, []).extend(_images(collector, places[0]))
            elif split == "train":
                raise InputError(f"{file}: there is no {entry}, here or below {file.parent}; correct the line '{key}:'")
            else:
                collector.note("split", f"{file} has a {key} split at {entry}, which is not here", file)
            if len(places) > 1 and not places[0].resolve().is_relative_to(file.parent.resolve()):
                collector.note("split", f"{file}: {entry} is read from {places[0]}, as written, not {places[1]}", file)
    for split in ("val", "test"):
        if split in splits and splits[split] == splits.get("train"):
            collector.note("split", f"{file} gives the training images as its {split} split too; that is ignored", file)
            del splits[split]
    return splits


def _places(folder: Path, base: str, entry: str) -> list[Path]:
    """Where a path may be: first as it is written, and then as the end of one that was on someone else's computer."""
    written, root = entry.replace("\\", "/"), base.replace("\\", "/")
    parts, roots = ([part for part in path_parts(path) if part != ".."] for path in (entry, base))
    # Of `/home/x/test/images`, the tail `images` alone would be some other split's.
    tails = [parts[start:] for start in range(len(parts))] or [[]]
    tails = [tail for tail in tails if len(tail) == len(parts) or len(tail) > 1 or split_mentioned(tail[0])]
    places = [folder / root / written, *(folder.joinpath(*roots[start:], written) for start in range(len(roots)))]
    places += [*(folder.joinpath(*tail) for tail in tails), above(folder) / root / written]
    if len(parts) > 1 and not any(map(split_mentioned, parts[-2:])):
        places.append(folder / parts[-1])
    found = [Path(os.path.normpath(place)) for place in places]
    return list({os.path.realpath(place): place for place in found if os.path.exists(place)}.values())  # noqa: PTH110


def _images(collector: Collector, place: Path) -> list[Path]:
    if place.is_dir():
        return [file for file in Walk(place) if is_image(file)]
    collector.files[place] = None
    return [image for line in names_in(read_text(place)) if (image := collector.locate(line, place))]


def _uploads(collector: Collector) -> dict[Path, Path]:
    """The user's own images, and their files in Label Studio's export, whose names begin with the id of the upload."""
    tree, files = collector.tree, dict[Path, Path]()
    copies = [image for image in tree.images if UPLOAD_PREFIX.match(image.stem)]
    # Images under their uploads' names are either in YOLO's own layout, or the user's, renamed where they lay.
    stems = {image.stem for image in copies} if any(map(_label_file, copies)) else set()
    for file in tree.ending(".txt"):
        image = file.stem not in stems and UPLOAD_PREFIX.match(file.stem) and tree.locate(file.stem, file)
        if image and not _label_file(image):
            collector.files[file] = None
            if (first := files.setdefault(image, file)) != file and read_bytes(first) != read_bytes(file):
                raise two_versions(image, first, file)
    return files


def _labelled(
    collector: Collector, images: list[Path], split: Split | None, uploads: dict[Path, Path]
) -> dict[Path, Path | None]:
    """Images and their label files. One of nothing needs no file, but a folder without any has not been labelled.

    Label Studio writes a file for every image that was labelled, so there one without is not a background.
    """
    files = {image: _label_file(image) for image in images}
    folders = {image.parent for image, file in files.items() if file}
    files = {image: file or uploads.get(image) for image, file in files.items()}
    if not any(files.values()) and split in (None, "train"):
        raise InputError(
            f"{collector.tree.source}: no YOLO label files were found for {counted(len(images), 'image')}. "
            "The labels of images/a.jpg belong in labels/a.txt or images/a.txt"
        )
    labelled = {image: file for image, file in files.items() if file or image.parent in folders}
    if bare := [image for image, file in labelled.items() if not file]:
        collector.note("unlabelled", f"taken as empty for having no label file: {counted(len(bare), 'image')}", *bare)
    collector.unlabelled([str(image) for image in files if image not in labelled])
    return labelled


def _label_file(image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    parts = beside.parts
    places = [
        Path(*parts[:position], folder, *parts[position + 1 :])
        for position in reversed(range(len(parts) - 1))
        if parts[position].lower() in ("images", "jpegimages")
        for folder in ("labels", "Labels")
    ]
    return next((file for file in (*places, beside, beside.parent / "labels" / beside.name) if file.is_file()), None)
