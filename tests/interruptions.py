"""Stopping a training run at a chosen step."""

import pytest

import convolva
from convolva.training.trainer import Trainer


class Killed(BaseException):
    pass


def kill():
    raise Killed


def train_until(step, event, *arguments, **options):
    """Train, and call `event` just before the given step of this call."""
    original, steps = Trainer.step, iter(range(1000))

    def stepping(*inputs):
        if next(steps) == step:
            event()
        return original(*inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", stepping)
        convolva.train(*arguments, **options)
