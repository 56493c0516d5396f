"""How good an instance segmentation is: COCO's mean average precision of its masks, and how well it counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.records import Box, Mask
from convolva.tasks.scorer import THRESHOLDS
from convolva.tasks.segment.decoder import SegmentDecoder, SegmentedObject
from convolva.tasks.segment.settings import SegmentSettings
from convolva.tasks.spatial.object_scorer import ObjectScorer

if TYPE_CHECKING:
    from convolva.data.records import Instance
    from convolva.data.regions import RLE
    from convolva.tasks.spatial.objects import DetectedObject


class SegmentScorer(ObjectScorer[SegmentSettings]):
    settings_type = SegmentSettings
    decoder_type = SegmentDecoder

    def shapes(self, image: int, objects: Sequence[DetectedObject] | Sequence[Instance]) -> list[RLE]:
        size = self.placements[image].width, self.placements[image].height

        def encoded(one: DetectedObject | Instance) -> RLE:
            if isinstance(one, SegmentedObject):
                return one.mask
            mask = getattr(one, "mask", None) or Mask.filling(Box(*one.box or ()))  # the baseline guesses boxes
            return mask.region(*size).rle(*size)

        return list(map(encoded, objects))

    def counting(self, labelled: np.ndarray, found: np.ndarray, right: np.ndarray) -> dict[str, float]:
        return {"threat_score": _threat_score(labelled, found, right), **super().counting(labelled, found, right)}

    def fitted_metrics(self) -> tuple[str, ...]:
        return ()

    def threshold(self) -> float:
        """The one with the highest threat score."""
        matches = self.matches()
        tallies = (matches.tally(np.full(matches.labelled.shape[1], threshold)) for threshold in THRESHOLDS)
        scores = [_threat_score(matches.labelled, *tally) for tally in tallies]
        return float(THRESHOLDS[np.argmax(np.nan_to_num(scores))])


def _threat_score(labelled: np.ndarray, found: np.ndarray, right: np.ndarray) -> float:
    """TP / (TP + FP + FN)."""
    cases = labelled.sum() + found.sum() - right.sum()
    return float(right.sum() / cases) if cases else np.nan
