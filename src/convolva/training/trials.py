"""Choosing the input size, the backbone, its fine-tuning and the doubtful flips, by trials on the training images.

A trial trains nothing. It asks how well a linear map from a candidate's frozen features gives the labels of images
that the map was not fitted to, and compares two candidates image by image.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np
import torch

from convolva.data.folds import draw_folds
from convolva.errors import InputError
from convolva.host.memory import Shortage
from convolva.inference.backend import Forward
from convolva.inference.batches import batch_size, in_batches
from convolva.nets.files import Unavailable
from convolva.tasks.choices import Choices, Question, TrialRows
from convolva.tasks.recipe import Recipe
from convolva.training.flipping import FEWEST_EXAMPLES, FLIPS, Flip
from convolva.training.loader import ImageLoader
from convolva.training.ridge import held_out
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup

SURE = 2.0  # standard errors by which an answer must be better
FOLDS = 4
FEWEST = 12  # images
OF_EACH_CLASS = 8  # images, where there are too many classes to try them all
HARMLESS = 0.1  # the share of what the map explains that it may lose on flipped images


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    features: dict[int, np.ndarray]  # the chosen network's, by place in the store, where it has one for an image


@dataclass(frozen=True)
class _Candidate:
    choices: Choices
    recipe: Recipe


def run_trials(
    first: Setup, propose: Callable[[Choices], Recipe], set_up: Callable[[Recipe, np.ndarray], Setup], run: TrainingRun
) -> Outcome:
    """`first` follows the cautious choices. `set_up` gives its like for a recipe, to train on some of its images."""
    indices, choices, recipe = _sample(first, run.seed), Choices(), first.recipe
    if len(indices) < FEWEST:
        return Outcome(recipe, {})
    try:
        trials = _Trials(first, indices, set_up, run)
    except InputError:  # too few groups to hold any out
        return Outcome(recipe, {})
    reasons: dict[str, list[str]] = defaultdict(list)
    for question in first.learner.questions:
        answers = [replace(choices, **{question.choice: answer}) for answer in question.answers]
        if verdict := _decide(question, (_Candidate(one, propose(one)) for one in answers), trials):
            choices, recipe = verdict[0].choices, verdict[0].recipe
            reasons[question.field].append(verdict[1])
    for name in _doubtful_turns(first, recipe):
        turned = replace(choices, turns=(*choices.turns, name))
        if not getattr(propose(turned).augmentation, name):  # the user has ruled it out
            break
        if not trials.is_harmless(FLIPS[name]):
            reasons["augmentation"].append(f"{FLIPS[name].words} were not clearly harmless in a trial")
            break
        choices, recipe = turned, propose(turned)
        reasons["augmentation"].append(f"{FLIPS[name].words} did no harm in a trial")
    told = {field: "; ".join(filter(None, [recipe.reasons.get(field), *whys])) for field, whys in reasons.items()}
    return Outcome(replace(recipe, reasons={**recipe.reasons, **told}), trials.vectors(recipe))


def _decide(question: Question, candidates: Iterator[_Candidate], trials: _Trials) -> tuple[_Candidate, str] | None:
    """The winner and why, unless the user or the data left nothing to choose."""
    held, why = next(candidates), ""
    for challenger in candidates:
        old, new = question.words(held.recipe), question.words(challenger.recipe)
        if old == new:
            continue
        before = trials.errors(held)
        if trials.is_solved(held):
            return held, why or f"{old} made next to no mistakes in a trial"
        try:
            after = trials.errors(challenger)
        except (Unavailable, Shortage) as error:
            lack = "memory" if isinstance(error, Shortage) else "its weights, which could not be downloaded"
            return held, why or f"{new} was not tried, for lack of {lack}"
        if not (np.mean(before - after) >= question.margin and _clearly_lower(after, before, trials.groups)):
            return held, why or f"{new} was not clearly better in a trial"
        if not trials.fits_the_time(challenger.recipe):
            return held, why or f"{new} would take too much of --minutes"
        held, why = challenger, f"in a trial, {new} erred {1 - after.sum() / before.sum():.0%} less than {old}"
    return (held, why) if why else None


def _doubtful_turns(first: Setup, recipe: Recipe) -> list[str]:
    """Random features are no judge of them, and a linear probe sees no augmented image.

    Each class is tested later, by `FlipTrial`, which needs enough examples.
    """
    examples = Counter(
        one.label for sample in first.learner.dataset.samples for one in first.learner.classified(sample)
    )
    is_unused = recipe.transfer == "head" and first.probe_site
    if recipe.transfer == "none" or is_unused or np.median([*examples.values()] or 0) < FEWEST_EXAMPLES:
        return []
    is_square = all(one.size[0] == one.size[1] for one in (first.recipe, recipe))
    return [name for name in first.learner.turns if is_square or name != "quarter_turns"]


def _clearly_lower(new: np.ndarray, old: np.ndarray, groups: np.ndarray) -> bool:
    """Related images are one piece of evidence."""
    gains = np.bincount(groups, old - new)
    return bool(gains.mean() > SURE * gains.std(ddof=1) / np.sqrt(len(gains)))


def _sample(setup: Setup, seed: int) -> np.ndarray:
    """Training images, taken from each class in turn."""
    count, by_class = setup.learner.trial_images, defaultdict(list)
    for index in np.random.default_rng(seed).permutation(setup.images.train).tolist():
        by_class[setup.images.store.samples[index].classes[:1]].append(index)
    turns = zip_longest(*list(by_class.values())[: max(count // OF_EACH_CLASS, 10)])
    return np.sort([index for index in chain.from_iterable(turns) if index is not None][:count])


class _Trials:
    """On the images at `indices`. Each network sees them once at each size."""

    def __init__(
        self, first: Setup, indices: np.ndarray, set_up: Callable[[Recipe, np.ndarray], Setup], run: TrainingRun
    ) -> None:
        self._first, self._indices, self._set_up, self._run = first, indices, set_up, run
        relations = first.images.relations
        parts = draw_folds(first.images.store.samples, indices, relations, FOLDS, run.seed).parts
        self._folds = [np.isin(indices, part) for part in parts]
        self.groups = np.unique(relations.groups()[indices], return_inverse=True)[1]
        self._rows: dict[object, tuple[TrialRows, float]] = {}
        self._predictions: dict[object, np.ndarray] = {}

    def errors(self, candidate: _Candidate) -> np.ndarray:
        return _errors(*self._answers(candidate))

    def is_harmless(self, flip: Flip) -> bool:
        """Whether a map that was fitted to the images as they are does nearly as well on flipped ones."""
        cautious = _Candidate(Choices(), self._first.recipe)
        (rows, _), upright = self._measured(cautious.recipe), self.errors(cautious)
        flipped, _ = _measure(self._set_up(cautious.recipe, self._indices), self._run, flip)
        errors = _errors(held_out(rows.features, rows.values, self._folds, flipped.features), rows.values)
        return _clearly_lower(errors, upright + HARMLESS * (1 - upright.mean()), self.groups)

    def is_solved(self, candidate: _Candidate) -> bool:
        return self._first.learner.solves_trial(*self._answers(candidate))

    def fits_the_time(self, recipe: Recipe) -> bool:
        """Whether the passes through the frozen network leave half of `--minutes`."""
        minutes, (_, seconds) = self._run.options.minutes, self._measured(recipe)
        return not minutes or seconds * len(self._first.images.store) * (recipe.views or 1) < 30 * minutes

    def vectors(self, recipe: Recipe) -> dict[int, np.ndarray]:
        rows, _ = self._rows.get((recipe.model, recipe.size), (None, 0))
        if rows is None or rows.features.shape[1] > 1:
            return {}
        return dict(zip(self._indices.tolist(), rows.features[:, 0], strict=True))

    def _answers(self, candidate: _Candidate) -> tuple[np.ndarray, np.ndarray]:
        """The predicted values, and the true ones."""
        recipe, deepest = candidate.recipe, candidate.choices.deepest
        rows, _ = self._measured(recipe)
        if (key := (recipe.model, recipe.size, deepest)) not in self._predictions:
            features = rows.features if deepest or rows.earlier is None else rows.earlier
            self._predictions[key] = held_out(features, rows.values, self._folds)
        return self._predictions[key], rows.values

    def _measured(self, recipe: Recipe) -> tuple[TrialRows, float]:
        """With the seconds that an image took."""
        if (key := (recipe.model, recipe.size)) not in self._rows:
            self._rows[key] = _measure(self._set_up(recipe, self._indices), self._run)
        return self._rows[key]


def _errors(predicted: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean squared error on each image, as a share of that of always the mean."""
    return np.square(predicted - values).sum(-1).mean(-1) / (values.var((0, 1)).sum() + 1e-12)


def _flipped(forward: Forward, flip: Flip) -> Forward:
    """It sees the images flipped. Its maps are flipped back, so that the labels stay where they are."""

    def flipped(pixels: np.ndarray, threads: int | None) -> list[np.ndarray]:
        seen = flip.turn(torch.tensor(pixels).movedim(3, 1)).movedim(1, 3).contiguous().numpy()
        return [flip.undo(torch.from_numpy(one)).numpy() if one.ndim == 4 else one for one in forward(seen, threads)]

    return flipped


def _measure(setup: Setup, run: TrainingRun, flip: Flip | None = None) -> tuple[TrialRows, float]:
    learner, config, loader = setup.learner, setup.config, ImageLoader(setup, setup.images.train, run.backend)
    forward = run.backend.forward(lambda: learner.trial_network(setup.network), config)
    forward, what = (_flipped(forward, flip), flip.words) if flip else (forward, config.network)

    def work(positions: list[int], threads: int | None) -> TrialRows:
        pixels, targets = loader.draw(positions)
        # Every candidate is asked about the same places of the same images.
        generators = [np.random.default_rng((run.seed, position)) for position in positions]
        return learner.trial_rows(forward(pixels, threads), targets, generators)

    parts, began = [], time.perf_counter()
    with run.progress(f"Trying {what} at {max(config.shape)} pixels", len(loader)) as advance:
        for part in in_batches(work, range(len(loader)), batch_size(config, run.backend)):
            parts.append(part)
            advance(len(part.values))
    return TrialRows.joined(parts), (time.perf_counter() - began) / len(loader)
