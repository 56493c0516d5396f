"""A trained model: using it (`predictor.py`), its folder (`folder.py`), and making one (`making.py`)."""

from convolva.model.predictor import Failure, Model, load

__all__ = ["Failure", "Model", "load"]
