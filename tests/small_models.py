"""A small trained model of each task, made once. Their classes and points have names that must stay text."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from drawn_classes import QUICK, SHAPES, draw
from PIL import Image

import convolva
from convolva import tasks
from convolva.tasks.spatial import shapes

SCRIPT, FORMULA = "<script>alert(1)</script>", "=1+1"
_RENAMED = {"disc": SCRIPT, "bars": FORMULA, "circle": SCRIPT, "square": FORMULA, "nose": SCRIPT, "notch": FORMULA}
_RENAMED |= {"dart": SCRIPT, "kite": FORMULA}


@dataclass(frozen=True)
class Small:
    data: Path
    folder: Path
    images: list[Path]  # seven that it has not seen, in several sizes and shapes


def small_model(task, tmp_path_factory):
    return _trained(task, tmp_path_factory.getbasetemp() / f"small-{task}")


@cache
def _trained(task, home):
    data, options = home / "data", QUICK | {"epochs": 10}
    if task == "classify":
        _write_classes(data)
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shapes, "IMAGES", {"train": 64, "val": 40, "test": 16})
            # Any sooner, a detector's scores may say so little that calibration flattens them, and its heatmap too.
            options = {**tasks.named(task).write_demo(data).options, "epochs": 12, "batch": 8, "quiet": True}
    for labels in data.rglob("labels.*"):
        text = labels.read_text()
        for old, new in _RENAMED.items():
            text = text.replace(old, new)
        labels.write_text(text)
    convolva.train(data, home / "run", task=task, **options)

    images = [home / f"{index}.png" for index in range(7)]
    for index, (source, target) in enumerate(zip(sorted((data / "test").glob("*.png")), images, strict=False)):
        image = Image.open(source)
        image.resize((image.width + 9 * index, image.height * 4 // 3)).save(target)
    images[-1] = home / "6.jpg"  # large enough to be decoded at half its size
    image.resize((501, 403)).save(images[-1])
    return Small(data, home / "run", images)


def _write_classes(folder):
    rng = np.random.default_rng(0)
    for split, count in {"train": 150, "test": 30}.items():
        (folder / split).mkdir(parents=True)
        rows = [(f"{index:03}.png", SHAPES[index % 3]) for index in range(count)]
        for name, shape in rows:
            draw([shape], rng).save(folder / split / name)
        with (folder / split / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("image", "label"), *rows])
