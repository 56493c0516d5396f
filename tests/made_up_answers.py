"""Answers of each task that no network gave, on files of every kind. They need no training, and reach odd cases."""

import numpy as np
import tifffile
from films import film, pictures
from PIL import Image
from scipy import ndimage

from convolva.data.images import read_header
from convolva.data.regions import Region
from convolva.data.resize import Resize
from convolva.data.sources import Frame, Page
from convolva.model.compiled import CompiledModel
from convolva.model.inputs import with_frames
from convolva.tasks.classify.decoder import Classification, Label, Labelling
from convolva.tasks.config import Config
from convolva.tasks.landmarks.decoder import Landmarks
from convolva.tasks.localize.decoder import Localization
from convolva.tasks.pose.decoder import PosedObject, Poses
from convolva.tasks.segment.decoder import Segmentation, SegmentedObject
from convolva.tasks.semantic.decoder import PixelClasses
from convolva.tasks.spatial.objects import DetectedObject, Detection

NAMES = ("=1+1", "007", "no", 'a, "b"; c', "<b>&$x$", "猫 é", "../up")
POINTS = ("-nose", "left ear", "尾")
_PYRAMID = {"strides": [8], "width": 8, "window": None}
_SETTINGS = {
    "classify": {"multi_label": False},
    "multi-label": {"multi_label": True},
    "detect": {**_PYRAMID, "overlap": 0.5, "limit": 9},
    "localize": {**_PYRAMID, "loss": "heatmap", "reach": 1},
    "landmarks": {**_PYRAMID, "loss": "heatmap"},
    "pose": {**_PYRAMID, "keypoints": POINTS, "skeletons": {"no": POINTS[:2]}, "reach": 1, "limit": 9},
    "semantic": {"coarsest": 8, "crop": None},
    "segment": {"coarsest": 8, "crop": None, "radius": 4},
}
CASES = list(_SETTINGS)


def model_for(case):
    names = {"landmarks": POINTS, "semantic": ("background", *NAMES)}.get(case, NAMES)
    task = "classify" if case == "multi-label" else case
    config = Config(task, "made-up", names, Resize(8, 8), (0, 0, 0), (1, 1, 1), settings=_SETTINGS[case])
    return CompiledModel(config, None, "", None)


def write_photos(folder):
    """Namesakes in subfolders, odd names, a JPEG on its side, stacks of 8 and of 32 bits, and a video."""
    rng = np.random.default_rng(0)
    for name in ("a.png", "day 1/a.png", "day 2/a.jpg", "-ü #1, 50%.v2.png", "images/b.png", "turned.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x0112] = 6 if name == "turned.jpg" else 1
        Image.fromarray(rng.integers(256, size=(40, int(rng.integers(50, 70)), 3), dtype="u1")).save(
            folder / name, exif=exif
        )
    tifffile.imwrite(folder / "stack.tif", rng.integers(256, size=(2, 30, 44), dtype="u1"), photometric="minisblack")
    tifffile.imwrite(folder / "deep.tif", rng.random((2, 36, 30), "f4"), photometric="minisblack")
    return [folder, film(folder.parent / "clip.mp4", pictures(3))]


def answers_for(case, named, seed):
    """The first image has no object."""
    rng = np.random.default_rng(seed)
    for index, (name, source) in enumerate(with_frames(named, 1)):
        header = read_header(source)
        where = {"page": source.number} if isinstance(source, Page) else {}
        where |= {"frame": source.number, "time": source.time} if isinstance(source, Frame) else {}
        count = int(rng.integers(2, 4)) if index else 0
        yield _result(case, name, (header.width, header.height), count, rng, where), source


def _result(case, name, size, count, rng, where):
    labels, scores = rng.choice(NAMES, count).tolist(), rng.random(count).tolist()

    def box():
        low = rng.random(2) * size / 2
        return tuple(np.concatenate([low, np.minimum(low + 2 + rng.random(2) * size, size)]).round(2).tolist())

    def points(names):
        places = np.minimum(rng.random((len(names), 2)) * size * 1.3, size).round(2).tolist()
        return dict(zip(names, map(tuple, places), strict=True)), {one: rng.random() for one in names}

    if case == "classify":
        return Classification(name, labels[0] if count else None, 0.5, (Label("no", 0.5),), **where)
    if case == "multi-label":
        return Labelling(name, tuple(Label(label, 0.9) for label in dict.fromkeys(labels)), **where)
    if case == "localize":
        return Localization(name, bool(count), labels[0] if count else None, 0.5, box() if count else None, **where)
    if case == "landmarks":
        return Landmarks(name, *points(POINTS), **where)
    found = list(zip(labels, scores, strict=True))
    if case == "detect":
        return Detection(name, tuple(DetectedObject(*one, box()) for one in found), **where)
    if case == "pose":
        posed = (PosedObject(*one, box(), *points(POINTS[: 2 if one[0] == "no" else 3])) for one in found)
        return Poses(name, tuple(posed), **where)
    owners = ndimage.gaussian_filter(rng.normal(size=(count + 1, *size[::-1])), (0, 2, 2)).argmax(0)
    if case == "segment":
        objects = (SegmentedObject.of(*one, Region.of(owners == n), *size) for n, one in enumerate(found, 1))
        return Segmentation(name, tuple(objects), shape=size[::-1], **where)
    classes = np.array([0, *(1 + NAMES.index(label) for label in labels)])[owners].ravel()
    areas = dict(zip(("background", *NAMES), np.bincount(classes, minlength=8).tolist(), strict=True))
    return PixelClasses(name, areas, runs=(size[::-1], np.ones_like(classes), classes), **where)
