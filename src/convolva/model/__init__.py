"""A trained model: using it (`predictor.py`), its folder (`folder.py`), and what it writes (`outputs`, `export`)."""

from convolva.model.predictor import Model, load
from convolva.tasks.decoder import Failure

__all__ = ["Failure", "Model", "load"]
