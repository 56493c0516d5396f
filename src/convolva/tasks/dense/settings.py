"""What a model that answers for every pixel stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.config import Count


@dataclass(frozen=True)
class DenseSettings:
    coarsest: Count  # the stride of the deepest map that the head takes
    crop: list[int] | None  # the height and width of what it trains on, if that is less than the input
