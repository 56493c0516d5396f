"""Convolutional networks from a folder of pictures, on the computer that you already have.

model = convolva.train("photos/", out="run")
model.predict(["new.jpg"])
"""

from importlib import import_module

# Each name is imported when it is first used, because PyTorch takes seconds and prediction does without it.
_EXPORTS = {
    "InputError": "convolva.errors",
    "Model": "convolva.model",
    "accelerate": "convolva.engine",
    "load": "convolva.model",
    "summary": "convolva.summaries",
    "train": "convolva.model.making",
}
_MODULES = ("nets", "ops")

__all__ = [*_EXPORTS, *_MODULES]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"convolva.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'convolva' has no attribute {name!r}")
    export = globals()[name] = getattr(import_module(_EXPORTS[name]), name)
    return export


def __dir__() -> list[str]:
    return sorted(__all__)
