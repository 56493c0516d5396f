"""What a detector stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.config import Count, Counts


@dataclass(frozen=True)
class DetectSettings:
    strides: Counts  # of the feature pyramid's levels
    width: Count  # channels, in the pyramid and the head
    overlap: float  # the IoU threshold of non-maximum suppression
    limit: Count  # the most objects in an image
    overlap_across: float = 1.0  # the IoU above which boxes of two classes are one object
    factorised: bool = False  # objectness times class, and a distribution over each edge
