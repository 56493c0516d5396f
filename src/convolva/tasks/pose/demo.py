"""Up to three paper darts and kites in an image, which point every way. A kite has a tail where a dart has a notch."""

from pathlib import Path

import numpy as np

from convolva.tasks.recipe import Demo
from convolva.tasks.spatial.shapes import DART, Canvas, demo, placed, write_coco

CLASSES = {"dart": DART, "kite": {"nose": 0.7, "right_wing": 0.25 + 0.6j, "tail": -1.0, "left_wing": 0.25 - 0.6j}}


def write(folder: Path) -> Demo:
    write_coco(folder, _draw, [{"name": name, "keypoints": list(corners)} for name, corners in CLASSES.items()])
    return demo(folder)


def _draw(canvas: Canvas, rng: np.random.Generator) -> list[dict[str, object]]:
    drawn: list[tuple[int, np.ndarray]] = []
    for label in rng.integers(len(CLASSES), size=rng.integers(1, 4)).tolist():
        corners = placed(list(CLASSES.values())[label], rng, (15, 23))
        if all(np.linalg.norm(corners.mean(0) - other.mean(0)) > 28 for _, other in drawn):
            canvas.polygon(corners)
            drawn.append((label, corners))
    return [
        {"category_id": label, "keypoints": [value for x, y in corners.round(2).tolist() for value in (x, y, 2)]}
        for label, corners in drawn
    ]
