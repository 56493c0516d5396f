"""Pascal VOC: an XML file for each image."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from convolva.data.files import is_image
from convolva.data.formats import shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.image_lists import names_in
from convolva.data.formats.reading import clean, glimpse, read_bytes, read_text
from convolva.data.formats.tree import Tree, path_parts
from convolva.data.records import Box, Dataset, Instance, counted
from convolva.errors import InputError

NAME = "Pascal VOC"


def find(tree: Tree) -> list[Path]:
    files = tree.ending(".xml")
    if _is_list(tree):
        files = [file for file in tree.surroundings if file.suffix.lower() == ".xml"]
    return [file for file in files if re.search(rb"<annotation[\s>]", glimpse(file)[:4096])]


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME)
    if _is_list(tree):
        files = _listed(collector, files)
    for file in files:
        collector.files[file] = None
        try:
            root = ElementTree.fromstring(read_bytes(file).lstrip())
            instances = [_instance(element, _counts_from_one(root)) for element in root.iterfind("{*}object")]
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            collector.leave_out("bad-label", file, f"it is not valid Pascal VOC ({error})")
            continue
        if root.tag.rpartition("}")[2] != "annotation":
            del collector.files[file]
        elif image := _image(collector, file, root):
            collector.aliases[file.stem] = image
            collector.add_located(image, tree.split_of_folder(file), instances, size=_size(root))
    return collector.dataset("boxes")


def _is_list(tree: Tree) -> bool:
    """Whether the user gave a list such as `ImageSets/Main/test.txt`."""
    folders = [part.lower() for part in tree.folder.resolve().parts[-2:]]
    return not tree.is_folder and tree.source.suffix == ".txt" and "imagesets" in folders


def _listed(collector: Collector, files: list[Path]) -> list[Path]:
    source = collector.tree.source
    names = (Path(parts[-1]) for line in names_in(read_text(source)) if (parts := path_parts(line)))
    stems = {name.stem if is_image(name) or name.suffix == ".xml" else name.name for name in names}
    if absent := sorted(stems - {file.stem for file in files}):
        collector.note(
            "unlabelled", f"listed in {source}, but without an XML file: {counted(len(absent), 'name')}", *absent
        )
    collector.files[source] = None
    return [file for file in files if file.stem in stems]


def _image(collector: Collector, file: Path, root: ElementTree.Element) -> Path | None:
    """The image with the XML file's own name. Renaming files leaves `<filename>` stale, so it comes second."""
    written = _text(root, "filename")
    split = collector.tree.split_of_folder(file)
    for name in (written if Path(written).stem == file.stem else file.stem, written):
        if image := collector.tree.locate(name, file, split):
            return image
    return collector.locate((path_parts(_text(root, "path")) or [written or file.stem])[-1], file, split)


def _instance(element: ElementTree.Element, counts_from_one: bool) -> Instance:
    name = clean(_text(element, "name"))
    if not name:
        raise InputError("an object has no <name>")
    if element.find("{*}robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = (
            _number(element, f"robndbox/{{*}}{tag}") for tag in ("cx", "cy", "w", "h", "angle")
        )
        one = shapes.rectangle(
            name, Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle)
        )
    else:
        x0, y0, x1, y1 = (_number(element, f"bndbox/{{*}}{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
        if counts_from_one:
            x0, y0 = max(x0 - 1, 0), max(y0 - 1, 0)
        one = shapes.rectangle(name, Box(x0, y0, x1, y1), _rotation(element))
    return replace(one, ignore=_text(element, "difficult").lower() in ("1", "true"))


def _rotation(element: ElementTree.Element) -> float:
    """CVAT writes a rotated box as it was before it was turned, with the angle among its attributes."""
    attributes = element.iterfind("{*}attributes/{*}attribute")
    return next((_number(one, "value") for one in attributes if _text(one, "name") == "rotation"), 0)


def _counts_from_one(root: ElementTree.Element) -> bool:
    """The official sets do, and say that they are the official sets. Labelling tools count from 0."""
    return _text(root, "source/{*}database").startswith("The VOC20")


def _size(root: ElementTree.Element) -> tuple[float, float] | None:
    try:
        return _number(root, "size/{*}width"), _number(root, "size/{*}height")
    except InputError:
        return None


def _number(element: ElementTree.Element, path: str) -> float:
    text = _text(element, path)
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"<{path.rpartition('}')[2]}> is {text!r}, not a number") from None


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext("{*}" + path, "").strip()
