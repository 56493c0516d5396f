"""What each metric is called and what it means, for a reader who has not met it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral


@dataclass(frozen=True)
class Metric:
    title: str
    meaning: str = ""
    style: str = "{:.3f}"
    share: bool = True  # it runs from 0 to 1, and more is better

    def show(self, value: float | None) -> str:
        if value is None or math.isnan(value):
            return "\N{EN DASH}"
        return f"{value:,}" if isinstance(value, Integral) else self.style.format(value)


_PERCENT = "{:.1%}"

_METRICS = {
    "accuracy": Metric("accuracy", "Images whose top prediction is right.", _PERCENT),
    "top5": Metric("top-5 accuracy", "Images whose class is among the top five predictions.", _PERCENT),
    "balanced_accuracy": Metric("balanced accuracy", "Accuracy if every class were equally common.", _PERCENT),
    "calibration_error": Metric("calibration error", "The mean gap between confidence and accuracy.", share=False),
    "precision": Metric("precision", "Of what it reports, the share that is right.", _PERCENT),
    "recall": Metric("recall", "Of what is labelled, the share that it reports.", _PERCENT),
    "f1": Metric("F1", "Precision and recall in one figure."),
    "mAP": Metric("mAP", "Precision averaged over thresholds and labels."),
    "exact_match": Metric("exact match", "Images with every label right.", _PERCENT),
    "iou": Metric("mean IoU", "The overlap of its box and the labelled one, over their union."),
    "presence_accuracy": Metric("presence accuracy", "Images where it knows whether there is an object.", _PERCENT),
    "class_accuracy": Metric("class accuracy", "Objects that it finds and names rightly.", _PERCENT),
    "mAP50-95": Metric("mAP50-95", "Average precision, over IoU thresholds from 0.5 to 0.95."),
    "mAP50": Metric("mAP50", "Average precision, at an IoU of 0.5."),
    "OKS_mAP": Metric("OKS mAP", "Average precision, over keypoint similarities (OKS) from 0.5 to 0.95."),
    "OKS_mAP50": Metric("OKS mAP50", "Average precision, at a keypoint similarity of 0.5."),
    "threat_score": Metric(
        "threat score", "Objects found rightly, over those and the missed and the false, at IoU 0.5."
    ),
    "mIoU": Metric(
        "mIoU", "The overlap of a class's pixels with its labelled ones, over their union: the classes' mean."
    ),
    "IoU": Metric("IoU"),
    "dice": Metric("Dice", "Twice that overlap, over the sum of the two areas."),
    "pixel_accuracy": Metric("pixel accuracy", "Pixels with the right class, the background included.", _PERCENT),
    "found": Metric("found", "Objects that it reports at its threshold.", share=False),
    "labelled": Metric("labelled", "Objects in the labels.", share=False),
    "count_error": Metric("count error", "By how many objects an image's count is off.", "{:.2f}", False),
    "pixel_error": Metric("mean error", "From a point to its label, in the original image.", "{:.2f} px", False),
    "median_pixel_error": Metric("median error", "Half of the points are closer than this.", "{:.2f} px", False),
    "pck": Metric("PCK", "Points within a tenth of the subject's size of their label.", _PERCENT),
    "score_visible": Metric("score in sight", "The mean score of the points that can be seen.", "{:.2f}"),
    "score_hidden": Metric("score when hidden", "The mean score of the others: lower is better.", "{:.2f}", False),
    "false_alarms": Metric("false alarms", share=False),
    "average_precision": Metric("average precision"),
    "images": Metric("images", share=False),
}


def metric(name: str) -> Metric:
    return _METRICS.get(name) or Metric(name.replace("_", " "), share=False)
