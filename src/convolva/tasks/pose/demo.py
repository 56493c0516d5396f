"""Up to three paper darts in an image, which point every way and may overlap."""

from pathlib import Path

import numpy as np

from convolva.tasks.recipe import Demo
from convolva.tasks.spatial.shapes import DART, Canvas, dart, demo, write_coco


def write(folder: Path) -> Demo:
    write_coco(folder, _draw, [{"name": "dart", "keypoints": list(DART)}])
    return demo(folder)


def _draw(canvas: Canvas, rng: np.random.Generator) -> list[dict[str, object]]:
    darts: list[np.ndarray] = []
    for _ in range(rng.integers(1, 5)):
        corners = dart(rng, (14, 22))
        if len(darts) < 3 and all(np.linalg.norm(corners.mean(0) - other.mean(0)) > 28 for other in darts):
            canvas.polygon(corners)
            darts.append(corners)
    return [{"category_id": 0, "keypoints": np.c_[one.round(2), [2] * len(one)].ravel().tolist()} for one in darts]
