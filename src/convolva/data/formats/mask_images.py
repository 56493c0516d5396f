"""Masks that are images themselves: one for each photo, one for each class, or one for each object."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convolva.data.formats.collector import Collector
from convolva.data.formats.mask_names import read_key
from convolva.data.formats.mask_orientation import oriented
from convolva.data.formats.mask_pairs import MaskFile, paired
from convolva.data.formats.mask_pixels import MaskPixels, read_mask
from convolva.data.formats.mask_readings import Pairs, interpreted
from convolva.data.formats.masks import find_masks, masks_in
from convolva.data.formats.tree import Tree, others_than
from convolva.data.images import Header, UnreadableImage, read_header
from convolva.data.records import OUTLINED, VOID, Box, Dataset, Instance, Mask, Sample
from convolva.host.threads import in_threads

NAME = "masks"

_FOR_SHOW = re.compile(r"visuali[sz]ation|_colou?r$|overlay|outlines$", re.IGNORECASE)


def find(tree: Tree, listed: Sequence[Sample] = ()) -> list[Path]:
    """A folder of flat images that nothing names as masks may be a class of drawings, unless the task wants masks."""
    if tree.wanted.kind not in OUTLINED:
        return tree.once(masks_in).certain
    found = find_masks(_near(tree, listed), tree.folder, expected=True)
    return found.certain or found.likely


def read(tree: Tree, files: list[Path], listed: Sequence[Sample] = ()) -> Dataset:
    """Only the `listed` images, in their splits, if a table has chosen some."""
    collector = Collector(tree, NAME, painted=True)
    pairs = paired(collector, files, others_than(files, _near(tree, listed)))
    samples = {sample.image: sample for sample in listed if isinstance(sample.image, Path)}
    pairs = {photo: _plain(collector, some) for photo, some in pairs.items() if photo in samples or not samples}
    collector.mentioned.update(files)
    masks = _read_all(collector, pairs)
    pairs = {photo: some for photo, some in pairs.items() if all(one.path in masks for one in some)}
    if not pairs:
        return collector.dataset("pixels")  # which says why there is nothing
    key = read_key(tree, {photo.stem for photo in pairs})
    collector.files |= dict.fromkeys([*([key.file] if key.file else []), *masks])
    reading = interpreted(collector, pairs, masks, key)
    objects = tree.wanted.kind in ("masks", "boxes") or (bool(reading.legend.objects) and tree.wanted.kind != "pixels")
    words = reading.words
    if objects and not reading.legend.objects:
        words += ". Each connected piece is an object, so those that touch count as one"
    collector.note("masks", words)
    for photo, regions in reading.regions.items():
        if objects and not reading.legend.objects:
            regions = [(name, one) for name, whole in regions for one in ([whole] if name == VOID else whole.pieces())]
        instances = [
            Instance(name, Box(*region.box), mask=Mask.covering(region), ignore=name == VOID)
            for name, region in regions
            if region and (name != VOID or tree.wanted.kind != "boxes")
        ]
        labels, own = masks[pairs[photo][0].path].labels, samples.get(photo)
        size = labels.width, labels.height
        collector.add_located(photo, own.split if own else None, instances, size, own.columns if own else None)
    dataset = collector.dataset("boxes" if tree.wanted.kind == "boxes" else "masks")
    if not objects and not reading.legend.objects:
        dataset = replace(dataset, kind="pixels", names=tuple(dict.fromkeys([*reading.legend.values, *dataset.names])))
    return replace(dataset, legend=reading.legend)


def _near(tree: Tree, listed: Sequence[Sample]) -> list[Path]:
    """The images among which the masks of the listed ones may be. A table may lie beside other data sets."""
    depth, tops = len(tree.folder.parts), {Path(sample.name).parts[: len(tree.folder.parts) + 1] for sample in listed}
    own = [image for image in tree.images if image.parts[: depth + 1] in tops]
    return own if len(own) >= 2 * len(listed) > 0 else tree.images


def _plain(collector: Collector, masks: list[MaskFile]) -> list[MaskFile]:
    """Tools save a version to look at beside the one to learn from."""
    plain = [one for one in masks if not any(map(_FOR_SHOW.search, (one.path.stem, one.path.parent.name)))] or masks
    for one in set(masks).difference(plain):
        collector.tally("not used, being only pictures of other masks", "image", one.path, kind="unused")
    return plain


def _read_all(collector: Collector, pairs: Pairs) -> dict[Path, MaskPixels]:
    """A photo that lacks one of its masks is left out, since what that showed would be taught as background."""

    headers: dict[Path, Header] = {}

    def attempt(photo: Path) -> dict[Path, MaskPixels] | tuple[str, str]:
        try:
            header, masks = read_header(photo), {one.path: read_mask(one.path) for one in pairs[photo]}
        except UnreadableImage as error:
            return ("unreadable", error.reason) if error.args[0] == str(photo) else ("bad-label", str(error))
        headers[photo] = header
        shapes = [header.width / header.height, header.height / header.width][: 1 + header.sideways]
        sizes = {(mask.labels.width, mask.labels.height): file for file, mask in masks.items()}
        for (width, height), file in sizes.items():
            scaled = len(sizes) == 1 and np.isclose(width / height, shapes, rtol=0.01).any()
            if (width, height) != (header.width, header.height) and not scaled:
                size = f"{header.width} x {header.height}"
                return "bad-size", f"it has {size} pixels, and its mask {file} has {width} x {height}"
        return masks

    read: dict[Path, dict[Path, MaskPixels]] = {}
    for photo, outcome in zip(pairs, in_threads(attempt, pairs), strict=True):
        if isinstance(outcome, dict):
            read[photo] = outcome
        else:
            collector.leave_out(outcome[0], photo, outcome[1])
    return {file: mask for own in oriented(collector, read, headers).values() for file, mask in own.items()}


def on_pickles(tree: Tree) -> str | None:
    """Why Cellpose's own files are not read, if there are any."""
    pickle = next((file for file in tree.files if file.name.endswith("_seg.npy")), None)
    cure = "In Cellpose, save the masks as PNG or TIFF"
    return f"{pickle} is a pickle, which could run code, so it is not opened. {cure}" if pickle else None
