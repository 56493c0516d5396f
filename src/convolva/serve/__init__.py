"""A model behind HTTP: the routes (`app.py`), what they let in (`limits.py`), and their batches (`batching.py`)."""

from convolva.serve.app import application
from convolva.serve.limits import Limits
from convolva.serve.listening import run

__all__ = ["Limits", "application", "run"]
