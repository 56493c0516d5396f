"""What a pose model stores under `settings` in its `config.json`."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from convolva.tasks.config import Count, Counts


@dataclass(frozen=True)
class PoseSettings:
    keypoints: Annotated[list[str], msgspec.Meta(min_length=1)]
    skeletons: dict[str, list[str]]  # the keypoints of each class that has only some
    strides: Counts  # of the feature pyramid's levels
    width: Count  # channels, in the pyramid and the head
    reach: Annotated[float, msgspec.Meta(gt=0)]  # pixels of the input: the unit of the way from a centre to a point
    limit: Count  # the most objects in an image
    window: list[int] | None  # the height and width of the crops that it trains on
    standardised: bool = False  # the head brings the backbone's maps to one scale
