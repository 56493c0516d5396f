"""SLEAP's `.slp` files, through sleap-io: poses on the frames of videos, on images, or on frames within the file."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convolva.data.formats.collector import Collector
from convolva.data.formats.reading import clean
from convolva.data.formats.tree import Tree, name_key, path_parts, shared_start
from convolva.data.records import ANIMAL, Dataset, Instance, Keypoint, Moment, counted, some_of
from convolva.data.sources import UnreadableImage
from convolva.data.stills import stills
from convolva.errors import InputError

NAME = "SLEAP"

_VERSION = re.compile(r"\.v\d+(?=\.)")
_CENTRE = 0.5  # of the top-left pixel, where SLEAP has its origin


def find(tree: Tree) -> list[Path]:
    """A project also has its earlier versions, and copies of its labels among its models."""
    files = tree.ending(".slp")
    own = [file for file in files if {"models", "predictions"}.isdisjoint(file.relative_to(tree.folder).parts[:-1])]
    latest = {file.with_name(_VERSION.sub("", file.name).replace(".pkg.", ".")): file for file in sorted(own or files)}
    return tree.without_repeats(list(latest.values()))


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector, keypoints, twins = Collector(tree, NAME, files), dict[str, None](), dict[str, str]()
    for file in files:
        labels = _loaded(file)
        for skeleton in labels.skeletons:
            keypoints |= dict.fromkeys(map(clean, skeleton.node_names))
            twins |= {clean(a): clean(b) for pair in skeleton.symmetry_names for a, b in (pair, pair[::-1])}
        by_video: dict[Any, dict[int, list[Instance]]] = defaultdict(dict)
        for frame in labels.labeled_frames:
            instances = list(_instances(frame.user_instances, len(labels.skeletons) > 1))
            if instances or frame.is_negative:
                by_video[frame.video].setdefault(int(frame.frame_idx), []).extend(instances)
        if guessed := sum(not frame.user_instances and bool(frame.instances) for frame in labels.labeled_frames):
            message = (
                f"{file}: only a model's predictions, which are not learnt from, are in {counted(guessed, 'frame')}"
            )
            collector.note("unlabelled", message, file)
        for video, frames in by_video.items():
            _add_frames(collector, file, video, frames, place=labels.videos.index(video))
    names = list(keypoints)
    mirror = [names.index(twins.get(name, name)) for name in names] if twins else []
    return collector.dataset("points", names, mirror)


def _loaded(file: Path) -> Any:
    """Without its videos, which it may name by URL."""
    try:
        import sleap_io
    except ImportError:
        raise InputError(f"{file}: SLEAP files need an extra: pip install 'convolva[sleap]'") from None
    try:
        return sleap_io.load_slp(file.absolute(), open_videos=False)
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file}: this is not a whole SLEAP file ({error}); save it again") from error


def _instances(animals: Sequence[Any], by_skeleton: bool) -> Iterator[Instance]:
    """A node that is not visible has no place that anyone has vouched for."""
    for animal in animals:
        nodes = zip(animal.skeleton.node_names, (animal.numpy() + _CENTRE).tolist(), strict=True)
        if points := tuple(Keypoint(clean(name), x, y) for name, (x, y) in nodes if np.isfinite(x + y)):
            yield Instance(clean(animal.skeleton.name or ANIMAL) if by_skeleton else ANIMAL, points=points)


def _add_frames(collector: Collector, file: Path, video: Any, frames: dict[int, list[Instance]], place: int) -> None:
    split = collector.tree.split_of(file)
    if isinstance(video.filename, list):
        for number, instances in sorted(frames.items()):
            if number >= len(video.filename):
                collector.leave_out("unreadable", file, f"it labels image {number} of only {len(video.filename)}")
            elif image := collector.locate(str(video.filename[number]), file, split):
                collector.add_located(image, split, instances)
        return
    embedded = Path(video.filename) == file.absolute()
    source = file if embedded else _located(collector, str(video.filename), file)
    if not source:
        return
    title = f"{file}, video {place}" if embedded else str(source)
    try:
        if "crop" in video.backend_metadata:
            raise UnreadableImage(title, "it is a cropped view of a video. Export a package with its frames")
        images = stills(source, frames, _stored(video, source) if source.suffix in (".slp", ".h5", ".hdf5") else None)
    except UnreadableImage as error:
        return collector.leave_out("unreadable", source, error.reason)
    collector.files[source] = None
    if lacking := sorted(frames.keys() - images.keys()):
        collector.leave_out("unreadable", Path(f"frame {some_of(lacking)} of {title}"), "it is missing, or damaged")
    for number, image in sorted(images.items()):
        collector.add_located(
            image, split, frames[number], moment=Moment(title, number), name=f"{title}, frame {number}"
        )


def _stored(video: Any, source: Path) -> Any:
    from sleap_io.io.video_reading import HDF5Video

    about = video.backend_metadata
    return HDF5Video(
        str(source.absolute()), dataset=about.get("dataset"), input_format=about.get("input_format") or "channels_last"
    )


def _located(collector: Collector, written: str, file: Path) -> Path | None:
    """A local file: where the labels say, or else its namesake near them, since projects move between computers."""
    if os.path.isfile(direct := file.parent / written.replace("\\", "/").replace("//", "/")):  # noqa: PTH113 (for any name)
        return direct
    parts = list(map(name_key, reversed(path_parts(written))))
    alike = {
        path: shared_start(parts, list(map(name_key, reversed(path.parts)))) for path in collector.tree.surroundings
    }
    most = max([1, *alike.values()])
    best = [path for path, shared in alike.items() if shared == most]
    if len(best) > 1:
        raise InputError(f"{file}: the video {written} could be {best[0]} or {best[1]}; remove one")
    if not best:
        collector.leave_out(
            "unreadable", Path(written), f"{file} names this video, which is not here. Put it beside that"
        )
    return best[0] if best else None
