"""A drawn reaching task before a fixed side camera. Its keypoints are on separate things, and often hidden.

python benchmarks/side_view.py FOLDER
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZE = 832, 744
NAMES = "paw", "finger", "tongue", "lever", "spout"
FRAMES = {"train": 44, "test": 60}


def _texture(rng, cell, amount):
    noise = rng.normal(0, amount, (SIZE[1] // cell, SIZE[0] // cell)).astype(np.float32)
    return np.asarray(Image.fromarray(noise).resize(SIZE, Image.Resampling.BICUBIC))


def _rig():
    """Rods and screws, some of which look like the lever and the spout."""
    rng = np.random.default_rng(0)
    image = Image.fromarray((70 + _texture(rng, 90, 14) + _texture(rng, 7, 4)).clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for _ in range(14):
        start = rng.uniform(0, SIZE)
        end = start + rng.uniform(60, 260) * np.eye(2)[rng.integers(2)]
        pen.line([*start, *end], int(rng.uniform(30, 190)), int(rng.uniform(5, 16)))
        _disc(pen, end, rng.uniform(4, 9), int(rng.uniform(120, 220)))
    return image


def _disc(pen, centre, radius, grey):
    pen.ellipse([*(centre - radius), *(centre + radius)], grey)


def _heading(degrees):
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])


def _arm(pen, rng, shoulder, grey):
    """Returns the palm and the tip of its first finger."""
    angle = rng.uniform(5, 80)
    palm = shoulder + rng.uniform(90, 250) * _heading(angle)
    elbow = (shoulder + palm) / 2 + rng.uniform(10, 40) * _heading(angle + 90)
    pen.line([*shoulder, *elbow, *palm], 45, 24, joint="curve")
    _disc(pen, palm, 13, grey)
    angle, spread = angle + rng.uniform(-40, 40), rng.uniform(14, 28)
    tips = [palm + rng.uniform(22, 30) * _heading(angle + spread * (finger - 1.5)) for finger in range(4)]
    for tip in tips:
        pen.line([*palm, *tip], grey, 4)
    return palm, tips[0]


def frame(rig, rng):
    image = rig.copy()
    pen, points = ImageDraw.Draw(image), {}
    head = np.array([330, 250]) + rng.normal(0, 12, 2)
    _arm(pen, rng, head + np.array([-110, 110]), 135)  # the far one, which is not labelled
    pen.ellipse([*(head - (400, 70)), *(head + np.array([-50, 210]))], 38)
    pen.ellipse([*(head - (110, 60)), *(head + np.array([110, 60]))], 44)
    _disc(pen, head + np.array([30, -18]), 8, 200)
    if rng.random() < 0.4:
        mouth = head + np.array([80, 38])
        points["tongue"] = mouth + rng.uniform(14, 40) * _heading(rng.uniform(10, 60))
        pen.line([*mouth, *points["tongue"]], 150, 9)
    pivot = np.array([470, 660])
    for name, base, tip in (
        ("spout", np.array([720, 380]), np.array([470, 325]) + rng.normal(0, 9, 2)),
        ("lever", pivot, pivot + 170 * _heading(rng.uniform(-125, -65))),
    ):
        if rng.random() < 0.8:
            pen.line([*base, *tip], 165, 7)
            _disc(pen, tip, 6, 205)
            points[name] = tip
    if rng.random() < 0.75:
        points["paw"], points["finger"] = _arm(pen, rng, head + np.array([-80, 130]), 175)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(1.2))) * rng.uniform(0.9, 1.1) + _texture(rng, 2, 5)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), points


def write(folder):
    """Returns the tables of the training and the test frames."""
    rig, rng = _rig(), np.random.default_rng(1)
    for split, count in FRAMES.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        rows = [["image", *(f"{name}_{axis}" for name in NAMES for axis in "xy")]]
        for number in range(count):
            image, points = frame(rig, rng)
            image.save(folder / split / f"{number}.jpg", quality=92)
            rows.append([f"{number}.jpg", *(value for name in NAMES for value in points.get(name, ("", "")))])
        with (folder / split / "points.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return tuple(folder / split / "points.csv" for split in FRAMES)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
