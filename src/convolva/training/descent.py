"""Training by gradient descent: the loader, the trainer and the validator, put in a loop."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import cast

import numpy as np

from convolva.data.augment import Augmentation
from convolva.engine.activations import forward_fits
from convolva.errors import InputError
from convolva.inference.backend import Backend, Forward
from convolva.report.run_record import Epoch
from convolva.tasks.config import Config
from convolva.tasks.decoder import Predictions
from convolva.training.checkpoint import Checkpoint
from convolva.training.describing import describe_training
from convolva.training.loader import FeatureLoader, ImageLoader, Loader, steps_per_epoch
from convolva.training.loop import Budget, Loop, LoopState
from convolva.training.memory import require_step
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup
from convolva.training.trainer import Trainer
from convolva.training.validator import Validator

HEAD_VIEWS = 2  # of each image, for a head that fine-tuning will follow
CACHE_LIMIT = 8 << 30  # bytes of frozen stages' output, beyond which they are run again at every step


@dataclass(frozen=True)
class Descent:
    history: Sequence[Epoch]
    best: Epoch | None = None  # None where the loss diverged before any epoch was kept, or this process does not lead
    validation: Sequence[Predictions] = ()  # of `Setup.validated`
    diverged: bool = False
    # By place in the store, the `embedding` of the known images, if a frozen backbone has given it on the way.
    features: Mapping[int, np.ndarray] = field(default_factory=dict)


def descend(
    setup: Setup, first: Epoch | None, run: TrainingRun, resumable: Checkpoint | None, minutes: float | None
) -> Descent:
    """It has to beat the `first` epoch, if a linear probe gave one. The network is left with the weights to keep."""
    images, recipe = setup.images, setup.recipe
    if (count := len(setup.drawn)) < 2 * run.group.size:
        raise InputError(f"Training needs {2 * run.group.size} images or more, and there are fewer. Add some.")
    steps = steps_per_epoch(count, recipe.batch, run.group.size)
    require_step(setup.network, _cropped(setup), recipe, count // (steps * run.group.size), run.backend)
    epochs = run.options.epochs if minutes else recipe.epochs
    run.say(describe_training(recipe, epochs, minutes))
    resumable = resumable or run.start
    resumes = bool(run.start.progress) and not LoopState.from_json(run.start.progress).head_alone
    if recipe.head_epochs and not resumes:
        _fit_head(setup, run, resumable)
    trainer, loader, validator = _equip(setup, epochs, run)
    searched = len(images.train) if first is None and setup.probe_site else 0
    budget = Budget(epochs, minutes and 60 * minutes, 2 * len(setup.validated) + len(images.test) + searched)
    loop = Loop(trainer, loader, validator, budget, run, resumable)
    if resumes:
        loop.resume(run.start)
    elif first:
        loop.start_from(first)
        run.announce([first], setup.learner)
    loop.finish()
    history, best, diverged = loop.state.history, loop.state.best, loop.state.diverged
    if best is None or not run.group.leads:
        return Descent(history, diverged=diverged)
    features = {}
    whole = not (setup.learner.window or setup.config.resize.tiled)
    if recipe.transfer == "head" and whole and isinstance(validator.loader, FeatureLoader):
        pooled = chain(cast(FeatureLoader, loader).pooled, validator.loader.pooled)
        features = dict(zip(setup.known.tolist(), pooled, strict=False))
    return Descent(history, history[best], validator.predict(trainer.begin_validating()), diverged, features)


def _fit_head(setup: Setup, run: TrainingRun, resumable: Checkpoint) -> None:
    """So that fine-tuning does not begin with a random head's gradients. Nothing is validated meanwhile."""
    epochs = setup.recipe.head_epochs
    recipe = replace(setup.recipe, transfer="head", epochs=epochs, ema=0.0, views=HEAD_VIEWS)
    alone = replace(setup.following(recipe), images=replace(setup.images, val=setup.images.val[:0]))
    loop = Loop(*_equip(alone, epochs, run, validates=False), Budget(epochs, None, 0), run, resumable)
    loop.state.head_alone = True
    if run.start.progress:
        loop.resume(run.start)
    loop.finish()


def _equip(
    setup: Setup, epochs: int | None, run: TrainingRun, validates: bool = True
) -> tuple[Trainer, Loader, Validator]:
    """For the whole network on images, or for its later stages on the cached output of the frozen ones."""
    network, backend, learner = setup.network, run.backend, setup.learner
    frozen = setup.recipe.frozen_of(len(network.stages))
    images, validated = (ImageLoader(setup, indices, backend) for indices in (setup.drawn, setup.validated))
    early, cropped, tiled = partial(network.before, frozen), _cropped(setup), setup.config.resize.tiled
    views = _views_to_cache(setup, frozen, epochs, backend)
    forward = backend.forward(early, cropped) if views else None
    room = CACHE_LIMIT // (len(images) * _cached_bytes(forward, cropped, backend)) if forward else 0
    if setup.recipe.transfer == "head":  # its many epochs are affordable only on cached maps
        views = min(views, room)
    if not forward or not 0 < views <= room:
        return Trainer(network, frozen, learner, images, run), images, Validator(setup, backend)
    seeds = [(run.seed, view) if view or learner.window else None for view in range(views)]
    with run.progress("Running frozen stages", views * len(images) + validates * len(validated)) as advance:
        features = FeatureLoader(images, forward, seeds, advance)
        whole = backend.forward(early, setup.config) if validates and learner.window else forward
        scored = FeatureLoader(validated, forward if tiled else whole, [None], advance) if validates else None
    validator = Validator(setup, backend, scored, whole)
    return Trainer(network.after(frozen), 0, learner, features, run), features, validator


def _cropped(setup: Setup) -> Config:
    """With the input that a training step has."""
    height, width = setup.learner.window or setup.config.shape[1:]
    return replace(setup.config, resize=replace(setup.config.resize, height=height, width=width))


def _views_to_cache(setup: Setup, frozen: int, epochs: int | None, backend: Backend) -> int:
    """None at all, where the cache would save no work."""
    recipe = setup.recipe
    views = recipe.views and (1 if recipe.augmentation == Augmentation() and not setup.learner.window else recipe.views)
    if not views or not frozen or views >= (epochs or math.inf):
        return 0
    fits = backend.device.type != "cpu" or forward_fits(setup.network.stages[:frozen], setup.config.shape, images=1)
    return views if fits else 0


def _cached_bytes(frozen: Forward, config: Config, backend: Backend) -> int:
    """Of one view of an image."""
    values = sum(one.size for one in frozen(np.zeros((1, *config.resize.shape), np.uint8), None))
    return values * (2 if backend.precision == "fast" else 4)
