"""What a localizer stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.config import Count, Counts


@dataclass(frozen=True)
class LocalizeSettings:
    loss: str  # "heatmap", or "squared" for the textbook's vector
    strides: Counts  # of the feature pyramid's levels
    width: Count  # channels, in the pyramid and the head
    reach: float  # pixels from an untrained cell to each edge of its box
    standardised: bool = False  # the head brings the backbone's maps to one scale
