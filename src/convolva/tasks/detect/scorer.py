"""How good a detector is: COCO's mean average precision of its boxes, and how well it counts."""

from __future__ import annotations

from convolva.data.records import Dataset
from convolva.tasks.detect.decoder import DetectDecoder
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.spatial.object_scorer import ObjectScorer


class DetectScorer(ObjectScorer[DetectSettings]):
    settings_type = DetectSettings
    decoder_type = DetectDecoder

    @staticmethod
    def prepare(dataset: Dataset) -> Dataset:
        return dataset.as_boxes()
