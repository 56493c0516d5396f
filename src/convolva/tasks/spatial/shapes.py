"""Images of shapes, for the demos. They are drawn large and then reduced, so edges fall between pixels."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from convolva.data.regions import Region
from convolva.tasks.recipe import Demo
from convolva.tasks.spatial.boxes import iou

SIDE = 96
IMAGES = {"train": 600, "val": 100, "test": 150}
SHAPES = {"circle": 48, "square": 4, "triangle": 3}  # as regular polygons
DART = {"nose": 1.0, "right_wing": -0.7 + 0.6j, "notch": -0.25, "left_wing": -0.7 - 0.6j}  # y runs downwards
NETWORK = (
    "conv 16 3x3 stride=2 pad=1, batchnorm, relu, conv 32 3x3 stride=2 pad=1, batchnorm, relu, "
    "residual 48 stride=2, residual 64 stride=2"
)
_CLASSES = tuple({"name": name} for name in SHAPES)
_FINE = 4
_SHOWN = 6


class Canvas:
    """A dark, blotchy, grainy background to draw bright things on."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        blotches = Image.fromarray(rng.integers(10, 110, (4, 4, 3), np.uint8))
        self._image = blotches.resize((SIDE * _FINE, SIDE * _FINE), Image.Resampling.BILINEAR)

    def polygon(self, vertices: np.ndarray, colour: Sequence[int] | None = None) -> None:
        fill = tuple(colour or self._rng.permutation([255, *self._rng.integers(60, 256, 2)]).tolist())
        ImageDraw.Draw(self._image).polygon((vertices * _FINE).ravel().tolist(), fill)

    def save(self, path: Path) -> None:
        pixels = np.asarray(self._image.reduce(_FINE)) + self._rng.normal(0, 5, (SIDE, SIDE, 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, compress_level=1)


def regular(sides: int, centre: np.ndarray, radius: float, turn: float = 0.0) -> np.ndarray:
    angles = turn + 2 * np.pi * np.arange(sides) / sides
    return centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)


def placed(shape: Mapping[str, complex], rng: np.random.Generator, radii: tuple[float, float]) -> np.ndarray:
    """The corners of a shape that lies anywhere, and points any way."""
    radius = rng.uniform(*radii)
    corners = np.array(list(shape.values())) * radius * np.exp(2j * np.pi * rng.random())
    return np.stack([corners.real, corners.imag], 1) + rng.uniform(radius, SIDE - radius, 2)


def demo(data: Path) -> Demo:
    """The images to predict are enlarged, so that the names drawn on them leave the shapes in view."""
    shown = data / ".enlarged" / "test"  # hidden, or they would be read as images without labels
    shown.mkdir(parents=True)
    for path in sorted((data / "test").glob("*.png"))[:_SHOWN]:
        with Image.open(path) as image:
            image.resize((SIDE * _FINE, SIDE * _FINE), Image.Resampling.LANCZOS).save(shown / path.name)
    options = {"model": NETWORK, "size": SIDE, "epochs": 20, "batch": 16, "lr": 5e-3}
    return Demo(data, tuple(sorted(shown.iterdir())), options)


def write_shapes(folder: Path, count: Callable[[np.random.Generator], int], radii: tuple[float, float]) -> None:
    """Each image has up to `count` shapes, which do not touch, and their boxes."""

    def draw(canvas: Canvas, rng: np.random.Generator) -> list[dict[str, object]]:
        boxes = ((label, _box(one).round(2).tolist()) for label, one in scatter(canvas, rng, count(rng), radii))
        return [{"category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]} for label, (x0, y0, x1, y1) in boxes]

    write_coco(folder, draw)


def write_coco(
    folder: Path,
    draw: Callable[[Canvas, np.random.Generator], list[dict[str, object]]],
    classes: Sequence[Mapping[str, object]] = _CLASSES,
) -> None:
    """A folder with COCO labels for each split. `draw` fills an image, and gives its annotations."""
    rng = np.random.default_rng(0)
    for split, total in IMAGES.items():
        annotations: list[dict[str, object]] = []
        for index in range(total):
            for annotation in draw(canvas := Canvas(rng), rng):
                annotations.append({"id": len(annotations), "image_id": index, **annotation})
            canvas.save(folder / split / f"{index:04}.png")
        images = [{"id": i, "file_name": f"{i:04}.png", "width": SIDE, "height": SIDE} for i in range(total)]
        categories = [{"id": label, **one} for label, one in enumerate(classes)]
        labels = {"images": images, "categories": categories, "annotations": annotations}
        (folder / split / "labels.json").write_text(json.dumps(labels), encoding="utf-8")


def scatter(
    canvas: Canvas, rng: np.random.Generator, count: int, radii: tuple[float, float], overlap: float = 0
) -> list[tuple[int, np.ndarray]]:
    """The class and the vertices of up to `count` shapes, whose boxes have at most this IoU."""
    drawn: list[tuple[int, np.ndarray]] = []
    for _ in range(count):
        label, radius = int(rng.integers(len(SHAPES))), rng.uniform(*radii)
        centre = rng.uniform(radius, SIDE - radius, 2)
        vertices = regular(list(SHAPES.values())[label], centre, radius, rng.uniform(0, 2 * np.pi))
        if not any(iou(np, _box(vertices), _box(other).round(2)) > overlap for _, other in drawn):
            canvas.polygon(vertices)
            drawn.append((label, vertices))
    return drawn


def covered(vertices: np.ndarray) -> Region:
    return Region.of_polygons([vertices], SIDE, SIDE)


def _box(vertices: np.ndarray) -> np.ndarray:
    return np.concatenate([vertices.min(0), vertices.max(0)])
