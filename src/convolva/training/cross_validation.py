"""Honest figures from few images: each is answered by a model that was fitted without it."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from convolva.data.folds import Folds, draw_folds
from convolva.errors import InputError
from convolva.inference.batches import decoded
from convolva.report.run_record import Epoch
from convolva.tasks.decoder import Predictions
from convolva.tasks.network import TaskNetwork
from convolva.training.descent import Descent, descend
from convolva.training.probing import Probed
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup
from convolva.training.wide_probe import WIDE

_ENOUGH = 3000  # validation images, beside which more would add little certainty
_FEW = 500  # images, of which a fifth is too much to do without


@dataclass(frozen=True)
class OutOfFold:
    indices: np.ndarray  # in the store, sorted
    predictions: Predictions
    flattering: np.ndarray


def is_worthwhile(setup: Setup, probed: Probed, run: TrainingRun) -> bool:
    """For a probe that the user has given neither a validation split nor a share, where it costs little."""
    cheap = probed.site.dense.out_features <= WIDE and len(setup.images.val) < _ENOUGH
    return cheap and setup.drew_validation and run.options.val is None and setup.can_cross_validate


def cross_validate_probe(setup: Setup, probed: Probed, run: TrainingRun) -> OutOfFold:
    folds = _folds(setup, run.options.folds or (10 if len(setup.known) < _FEW else 5), run)
    answers: list[Predictions] = []
    with run.progress("Cross-validating", len(folds.parts)) as advance:
        for part in folds.parts:
            held = np.isin(setup.known, part)
            outputs = probed.probe.without(held, probed.solution).outputs(probed.examples[held].features)
            answers += decoded(setup.config, setup.images.store, setup.known[held], [[outputs.numpy()]])
            advance(1)
    return _out_of_fold(folds, [setup.known[np.isin(setup.known, part)] for part in folds.parts], answers)


def cross_validate(setup: Setup, probed: Probed | None, run: TrainingRun) -> tuple[Descent, OutOfFold | None]:
    """Train on every image, and again without each fold. No fold chooses an epoch: each model keeps its last."""
    folds = _agreed(_folds(setup, run.options.folds or 0, run), run)
    minutes = run.options.minutes and run.options.minutes / (len(folds.parts) + 1)
    try:
        for part in folds.parts:
            setup.holding_out(part, setup.network)
    except InputError as error:
        raise InputError("Without one of the folds, only one class is left. Add images of the others.") from error
    start = copy.deepcopy(setup.network)

    def without(part: np.ndarray, network: TaskNetwork) -> Setup:
        one = setup.holding_out(part, network)
        if probed and (site := one.probe_site):
            probed.probe.install(probed.probe.without(np.isin(setup.known, part), probed.solution), site.dense)
        return one.repeating_new_classes()

    whole = descend(without(folds.parts[0][:0], setup.network), None, run, setup.resumable(run.options), minutes)
    trained = []
    for number, part in enumerate(folds.parts, 1):
        if run.group.total([whole.diverged])[0]:
            return whole, None
        run.say(f"Fold {number} of {len(folds.parts)}: training without {len(part):,} of the images")
        fold = descend(without(part, copy.deepcopy(start)), None, run.aside(), None, minutes)  # again, if resumed
        if run.group.total([fold.diverged])[0]:
            raise InputError(
                f"The loss diverged in fold {number}. Try --lr {setup.recipe.lr / 10:g}, with --overwrite."
            )
        trained.append((fold.history, fold.validation))
    if not whole.best:
        return whole, None
    history = [_with_mean_validation(epoch, [history for history, _ in trained]) for epoch in whole.history]
    answers = [batch for _, batches in trained for batch in batches]
    whole = replace(whole, history=history, best=history[whole.history.index(whole.best)])
    return whole, _out_of_fold(folds, folds.parts, answers)


def _folds(setup: Setup, count: int, run: TrainingRun) -> Folds:
    folds = draw_folds(setup.images.store.samples, setup.known, setup.images.relations, count, run.seed)
    if run.options.folds and len(folds.parts) < count:
        run.say(f"The images are in too few groups for {count} folds, so there are {len(folds.parts)}.")
    return folds


def _agreed(folds: Folds, run: TrainingRun) -> Folds:
    """The leader's, since another processor may round a borderline pair of similar images the other way."""
    parts = json.loads(run.group.share(json.dumps([part.tolist() for part in folds.parts]).encode()))
    return replace(folds, parts=list(map(np.array, parts)))


def _out_of_fold(folds: Folds, answered: Sequence[np.ndarray], answers: Sequence[Predictions]) -> OutOfFold:
    return OutOfFold(folds.indices, Predictions.joined(answers)[np.argsort(np.concatenate(answered))], folds.flattering)


def _with_mean_validation(epoch: Epoch, histories: Sequence[Sequence[Epoch]]) -> Epoch:
    """So that the learning curves show the folds' held-out images."""
    scores = [one.val for history in histories for one in history if one.number == epoch.number and one.metrics]
    whole = len(scores) == len(histories)
    return replace(epoch, val={name: fmean(one[name] for one in scores) for name in scores[0]} if whole else {})
