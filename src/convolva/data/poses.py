"""Keypoints taken as poses: any number of objects in an image, each with a class, a box and its own points."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from convolva.data.images import UnreadableImage, read_header
from convolva.data.records import Box, Dataset, Finding, Instance, Keypoint, LabelKind, Sample, some_of

UNNAMED = "object"  # the class where the labels name none
MARGIN = 0.1  # of the longer side of the box around an object's points, where the labels have no box
LONE_MARGIN = 0.03  # of the image's longer side, around a single point


def are_poses(samples: Sequence[Sample], kind: LabelKind | None) -> bool:
    """If they are wanted, or if nothing is and some image has several objects with keypoints."""
    return kind == "poses" or (kind is None and any(one.secondary for sample in samples for one in sample.instances))


def as_poses(dataset: Dataset, kind: LabelKind | None) -> Dataset:
    if dataset.kind != "points" or not are_poses(dataset.samples, kind):
        return dataset
    classes = {one.label or UNNAMED for sample in dataset.samples for one in sample.instances if one.points}
    others = {one.label for sample in dataset.samples for one in sample.boxed} - classes - {""}

    def posed(sample: Sample) -> Sample:
        kept = (one for one in sample.instances if one.label not in others and (one.points or one.box))
        named = (replace(one, label=one.label or UNNAMED, box=one.box or _box_around(one, sample)) for one in kept)
        return replace(sample, instances=tuple(named))

    findings = (
        [Finding("reduced", f"these classes have no keypoints, and are not learnt: {some_of(sorted(others))}")]
        if others
        else []
    )
    if kind is None:
        message = "some images have several objects with keypoints, so these are poses; --task landmarks learns one set"
        findings.append(Finding("format", f"{message} of keypoints for each image"))
    return replace(
        dataset,
        kind="poses",
        names=tuple(sorted(classes)),
        keypoints=dataset.names,
        samples=tuple(map(posed, dataset.samples)),
        findings=(*dataset.findings, *findings),
    )


def _box_around(one: Instance, sample: Sample) -> Box:
    least = 1.0
    if len({(point.x, point.y) for point in one.points}) == 1:
        with suppress(UnreadableImage):  # it is named when the images are decoded
            header = read_header(sample.image)
            least = max(least, LONE_MARGIN * max(header.width, header.height))
    return box_around(one.points, least)


def box_around(points: Collection[Keypoint], least_margin: float = 1) -> Box:
    xs, ys = [point.x for point in points], [point.y for point in points]
    margin = max(MARGIN * max(max(xs) - min(xs), max(ys) - min(ys)), least_margin)
    return Box(min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin)
