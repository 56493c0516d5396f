"""What an instance segmentation model stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.dense.settings import DenseSettings


@dataclass(frozen=True)
class SegmentSettings(DenseSettings):
    radius: float  # of a typical object, in pixels of the input. The network gives each one's as a multiple of it.
