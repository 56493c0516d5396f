"""What a keypoint model stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.config import Count, Counts


@dataclass(frozen=True)
class LandmarksSettings:
    loss: str  # "heatmap", or "squared" for the textbook's regression of coordinates
    strides: Counts  # of the feature pyramid's levels
    width: Count  # channels, in the pyramid and the head
    window: list[int] | None  # the height and width of the crops that it trains on
    standardised: bool = False  # the head brings the backbone's maps to one scale
