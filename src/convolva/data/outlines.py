"""Labels that have outlines, as objects or as a class for each pixel, whichever format they came in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from convolva.data.records import (
    BACKGROUND,
    OUTLINED,
    VOID,
    Dataset,
    Finding,
    Instance,
    LabelKind,
    Mask,
    Sample,
    counted,
)
from convolva.data.regions import Region
from convolva.errors import InputError

UNKNOWN = -1  # in a label image, a pixel that is neither taught nor scored
MOST_CLASSES = 255  # of pixels, beside the background


def as_wanted(dataset: Dataset, kind: LabelKind | None) -> Dataset:
    """Polygons are boxes, unless a task wants their outlines."""
    if kind not in OUTLINED or dataset.kind in (kind, "labels"):
        return dataset
    if not any(one.outlined for sample in dataset.samples for one in sample.objects):
        return dataset
    dataset = _with_outlines_only(dataset.as_boxes())
    if kind == "masks":
        return replace(dataset, kind=kind)
    background = next((name for name in dataset.names if name.strip("_").lower() == BACKGROUND), BACKGROUND)
    return replace(dataset, kind="pixels", names=(background, *(name for name in dataset.names if name != background)))


def _with_outlines_only(dataset: Dataset) -> Dataset:
    """Of a box or a line, it is not known which pixels are the object's."""

    def known(one: Instance) -> Instance:
        return one if one.outlined or not one.box else replace(one, mask=Mask.filling(one.box), ignore=True)

    lacking = [sample.name for sample in dataset.samples for one in sample.objects if not one.outlined]
    message = "boxes and lines have no outline, so their pixels are neither learnt nor scored: "
    message += counted(len(lacking), "shape")
    findings = [Finding("reduced", message, tuple(dict.fromkeys(lacking)))] if lacking else []
    samples = tuple(replace(sample, instances=tuple(map(known, sample.boxed))) for sample in dataset.samples)
    present = {name for sample in samples for name in sample.classes}
    names = tuple(name for name in dataset.names if name in present)
    return replace(dataset, names=names, samples=samples, findings=(*dataset.findings, *findings))


def ignoring(dataset: Dataset, given: Collection[str]) -> Dataset:
    """With the objects of these classes neither taught nor scored. Values have been taken out of masks already."""
    if not given:
        return dataset
    classes = set(dataset.names[dataset.kind == "pixels" :])
    if dataset.kind in ("labels", "points") or classes <= set(given):
        raise InputError(
            f"--ignore {' '.join(given)} does not suit {dataset.source}. It takes values of masks or classes of "
            "objects, and has to leave a class to learn."
        )
    names, others = classes.intersection(given), set(given) - classes - {"none", BACKGROUND}
    if lacking := sorted(text for text in others if not dataset.legend or text[:1].isalpha()):
        finding = Finding("format", f"--ignore {lacking[0]} changes nothing, since there is no such class")
        dataset = replace(dataset, findings=(*dataset.findings, finding))

    def spared(one: Instance) -> Instance:
        return replace(one, label=VOID, ignore=True) if one.label in names else one

    samples = tuple(replace(sample, instances=tuple(map(spared, sample.instances))) for sample in dataset.samples)
    return replace(dataset, names=tuple(name for name in dataset.names if name not in names), samples=samples)


def regions_of(instances: Sequence[Instance], width: int, height: int) -> list[Region]:
    return [(one.mask or Mask()).region(width, height) for one in instances]


def painted(sample: Sample, values: Sequence[int], width: int, height: int) -> np.ndarray:
    """A label image, with a value for each of the sample's instances and 0 for the rest.

    Where two overlap, the smaller one shows. What is ignored lies beneath them all.
    """
    canvas = np.zeros((height, width), np.int16 if max(values, default=0) < 1 << 15 else np.int32)
    layers = zip(sample.instances, regions_of(sample.instances, width, height), values, strict=True)
    for one, region, value in sorted(layers, key=lambda layer: (not layer[0].ignore, -layer[1].area)):
        region.paint(canvas, UNKNOWN if one.ignore else value)
    return canvas
