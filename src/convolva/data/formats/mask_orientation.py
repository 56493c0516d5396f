"""Masks that fit their photo both before and after its EXIF rotation, as with a half turn or a square photo.

Some tools show a photo upright and some as it is stored. Only the photo's own edges tell which one drew the masks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from convolva.data.formats.collector import Collector
from convolva.data.formats.mask_pixels import MaskPixels
from convolva.data.images import Header, UnreadableImage, read_header, upright
from convolva.data.records import counted
from convolva.data.regions import LabelImage
from convolva.data.resize import Resize
from convolva.host.threads import in_threads

_SIDE = 128  # pixels, at which an outline need not be exact
_CLEARLY = 0.3  # the logarithm of the ratio of two contrasts
_AGREEMENT = 0.8  # the lead of one way over the other, as a share of the clear photos
_DOUBT = (
    "its EXIF orientation turns it, and its edges do not show whether its mask was drawn before or after that; "
    "save the image without an orientation, the same way up as its mask"
)

OfPhotos = dict[Path, dict[Path, MaskPixels]]


def oriented(collector: Collector, masks: OfPhotos, headers: Mapping[Path, Header]) -> OfPhotos:
    """Photos that stay in doubt are left out."""
    doubtful = [photo for photo, own in masks.items() if _is_doubtful(headers[photo], own)]
    leads = in_threads(lambda photo: _lead_of_turned(photo, headers[photo], masks[photo]), doubtful)
    verdicts = dict(zip(doubtful, _verdicts(np.array(list(leads))), strict=True))
    for photo in (photo for photo in doubtful if not verdicts[photo]):
        collector.leave_out("bad-label", photo, _DOUBT)
    if raw := [photo for photo in doubtful if verdicts[photo] > 0]:
        words = f"the masks of {counted(len(raw), 'image')} fit them as they are stored, and are turned with them"
        collector.note("masks", words, *raw)
    turned = {photo: {file: _turned(mask, headers[photo]) for file, mask in masks[photo].items()} for photo in raw}
    return {photo: own for photo, own in (masks | turned).items() if verdicts.get(photo) != 0}


def _verdicts(leads: np.ndarray) -> np.ndarray:
    """1 to turn a photo's masks, -1 to leave them, and 0 for doubt.

    If nearly all that are clear agree, one tool has drawn them, and the unclear ones follow. Otherwise each is alone.
    """
    own = np.sign(leads) * (abs(leads) > _CLEARLY)
    if abs(own.sum()) <= _AGREEMENT * np.count_nonzero(own):
        return own
    usual = np.sign(own.sum())
    return np.where(own == -usual, 0, usual)


def _is_doubtful(header: Header, masks: Mapping[Path, MaskPixels]) -> bool:
    """A mask with an orientation of its own has said which way it lies, and a blank one has none."""
    fits_both = header.orientation != 1 and (not header.sideways or header.width == header.height)
    return fits_both and any(len(mask.areas) > 1 and read_header(file).orientation == 1 for file, mask in masks.items())


def _turned(mask: MaskPixels, header: Header) -> MaskPixels:
    return replace(mask, labels=LabelImage.of(upright(mask.labels.array(), header)))


def _lead_of_turned(photo: Path, header: Header, masks: Mapping[Path, MaskPixels]) -> float:
    """The logarithm of the photo's contrast along the turned outlines, over that along the outlines as they are."""
    try:
        pixels, _ = Resize(_SIDE, _SIDE).load(photo)
    except UnreadableImage:  # it is named when the images are decoded
        return 0.0
    contrast, outlines = _steps(pixels), np.zeros((_SIDE, _SIDE), bool)
    for values in (mask.labels.array() for mask in masks.values()):
        rows, columns = (((np.arange(_SIDE) + 0.5) * side / _SIDE).astype(int) for side in values.shape)
        outlines |= _steps(values[rows[:, None], columns, None]) > 0
    turned, kept = (contrast[where].sum() + outlines.sum() + 1 for where in (upright(outlines, header), outlines))
    return float(np.log(turned / kept))


def _steps(values: np.ndarray) -> np.ndarray:
    """Of (rows, columns, channels), how much each pixel's neighbours differ."""
    return np.hypot(*np.gradient(values.astype(float), axis=(0, 1))).sum(-1)
