"""A trained model: using it (`predictor.py`), its folder (`folder.py`), and what it writes (`outputs`, `export`)."""

from convolva.tasks.decoder import Failure
from convolva.model.predictor import Model, load

__all__ = ["Failure", "Model", "load"]
