"""What a semantic segmentation model stores under `settings` in its `config.json`."""

from dataclasses import dataclass

from convolva.tasks.dense.settings import DenseSettings


@dataclass(frozen=True)
class SemanticSettings(DenseSettings):
    """Nothing of its own. What its masks' values mean is the configuration's `legend`."""
