"""The label formats. A new one is a module with `NAME`, `find` and `read`, and a line in `FORMATS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from convolva.data.formats import (
    box_csv,
    coco,
    cvat,
    deeplabcut,
    idx,
    label_csv,
    label_lists,
    label_studio,
    labelme,
    point_csv,
    sleap,
    via,
    voc,
    yolo,
)
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    find: Callable[[Tree], list[Path]]  # its label files, if there are any
    read: Callable[[Tree, list[Path]], Dataset]
    columns: bool = False  # whether `--label-column` chooses among its columns or attributes
    classes: bool = False  # whether a broken file of it may hold the images' classes, so that folders cannot stand in


# Of two that are equally full, the first is used. Class folders are what a folder is when it has none of these.
FORMATS = (
    Format(coco.NAME, coco.find, coco.read),
    Format(yolo.NAME, yolo.find, yolo.read),
    Format(voc.NAME, voc.find, voc.read),
    Format(deeplabcut.NAME, deeplabcut.find, deeplabcut.read),
    Format(sleap.NAME, sleap.find, sleap.read),
    Format(box_csv.NAME, box_csv.find, box_csv.read, columns=True),
    Format(point_csv.NAME, point_csv.find, point_csv.read),
    Format(cvat.NAME, cvat.find, cvat.read, columns=True, classes=True),
    Format(label_studio.NAME, label_studio.find, label_studio.read, columns=True, classes=True),
    Format(via.NAME, via.find, via.read, columns=True, classes=True),
    Format(labelme.NAME, labelme.find, labelme.read),
    Format(idx.NAME, idx.find, idx.read, classes=True),
    Format(label_csv.NAME, label_csv.find, label_csv.read, columns=True, classes=True),
    Format(label_lists.NAME, label_lists.find, label_lists.read, columns=True, classes=True),
)
