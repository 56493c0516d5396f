"""Up to six circles, squares and triangles in a picture."""

from pathlib import Path

from convolva.tasks.recipe import Demo
from convolva.tasks.spatial.shapes import demo, splits, write_shapes


def write(folder: Path) -> Demo:
    write_shapes(folder, splits(500, 100), lambda rng: int(rng.integers(7)), radii=(9, 20))
    return demo(folder, epochs=12)
