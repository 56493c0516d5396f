"""From a setup to trained weights: fit a linear probe, settle the recipe, and train what it leaves open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from convolva import tasks
from convolva.tasks.choices import ProbeScore
from convolva.tasks.decoder import Predictions
from convolva.tasks.evaluation import Answers, Mistake
from convolva.tasks.recipe import Recipe
from convolva.training.cross_validation import OutOfFold, cross_validate, cross_validate_probe, is_worthwhile
from convolva.training.descent import Descent, descend
from convolva.training.describing import describe_training
from convolva.training.flipping import FlipTrial
from convolva.training.probing import Probed, features_of, find_suspects, fit_probe
from convolva.training.recipes import settle_recipe
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup

WORTH_REFITTING = 0.1  # validation images for each training image


@dataclass(frozen=True)
class Fitted:
    setup: Setup  # its network has the weights, and its recipe is the one that was followed
    descent: Descent
    answers: Answers = "saved"  # otherwise the network has since learned from the validation images too
    out_of_fold: OutOfFold | None = None
    suspects: Sequence[Mistake] = ()  # images whose labels look wrong

    @property
    def learned(self) -> np.ndarray:
        """The images that the network has learned from."""
        return self.setup.images.train if self.answers == "saved" else np.sort(self.setup.known)

    @property
    def validated(self) -> np.ndarray:
        return self.out_of_fold.indices if self.out_of_fold else self.setup.validated

    @property
    def validation(self) -> Sequence[Predictions]:
        """Of `validated`, by weights that had not learned from those images, if there is a validation split."""
        return [self.out_of_fold.predictions] if self.out_of_fold else self.descent.validation


def fit(setup: Setup, run: TrainingRun) -> Fitted:
    site = setup.probe_site
    probed = fit_probe(setup, site, run) if site and setup.recipe.transfer != "none" else None
    setup = replace(setup, features={})  # training moves them
    score, answers = _probe_score(setup, probed, run) if probed else (None, None)
    setup = setup.following(run.start.recipe or _settled(setup, score, run))
    if probed and setup.recipe.transfer == "head":
        run.say(describe_training(setup.recipe))
        run.announce([probed.epoch], setup.learner)
        features = dict(zip(setup.known.tolist(), probed.probe.features(), strict=True))
        fitted = Fitted(setup, Descent([probed.epoch], probed.epoch, probed.validation, features=features))
    elif run.options.folds:
        descent, out_of_fold = cross_validate(setup, probed, run)
        fitted = Fitted(setup, descent if out_of_fold else replace(descent, best=None), "out-of-fold", out_of_fold)
    else:
        first, resumable = probed.epoch if probed else None, setup.resumable(run.options)
        fitted = Fitted(setup, descend(setup.repeating_new_classes(), first, run, resumable, run.options.minutes))
    if not site or not fitted.descent.best:
        return fitted
    # Pretrained features have not learned the labels. From scratch, only now are there any to compare images by.
    examples = probed.examples if probed else features_of(setup, site, run)
    fitted = replace(fitted, suspects=find_suspects(setup, examples))
    return _refitted(fitted, probed, answers, run) if probed and fitted.answers == "saved" else fitted


def _settled(setup: Setup, score: ProbeScore | None, run: TrainingRun) -> Recipe:
    """The leader measures, so that every process makes the same choices."""
    keeping_labels = FlipTrial(setup, bool(run.options.flip)).keeping_labels if run.group.leads else None
    return run.agreed(settle_recipe(setup.learner, setup.network, run.options, score, keeping_labels))


def _probe_score(setup: Setup, probed: Probed, run: TrainingRun) -> tuple[ProbeScore | None, OutOfFold | None]:
    """If the recipe depends on it. Out of fold where that is cheap, so that a few images do not decide the run."""
    is_settled = run.start.recipe or run.options.transfer or run.options.frozen or setup.recipe.transfer == "head"
    if is_settled or not run.group.leads or not len(setup.images.val):
        return None, None
    metrics, indices, answers = probed.epoch.metrics, setup.images.val, None
    if is_worthwhile(setup, probed, run):
        answers = cross_validate_probe(setup, probed, run)
        indices, scorer = answers.indices, tasks.named(setup.config.task).scorer
        metrics = scorer.over(setup.config, [answers.predictions], setup.images.store.samples_at(indices)).metrics()
    return ProbeScore(*next(iter(metrics.items()), ("accuracy", math.nan)), len(indices)), answers


def _refitted(fitted: Fitted, probed: Probed, answers: OutOfFold | None, run: TrainingRun) -> Fitted:
    """With the last layer fitted to the validation images too, where they were drawn from the training data.

    A validation split of the user's own stays unseen, because `eval` may be asked to score it. `answers` are the
    probe's, if it has been cross-validated already.
    """
    setup, descent, images = fitted.setup, fitted.descent, fitted.setup.images
    if not (setup.drew_validation or run.options.folds) or not descent.best or descent.diverged:
        return fitted
    if descent.best.number:
        # Fine-tuning has moved the features, which repay being computed again only for many images.
        if len(images.val) < WORTH_REFITTING * len(images.train):
            return fitted
        probed = fit_probe(setup, probed.site, run)
    probed.refit()
    if not descent.best.number and (run.options.folds or is_worthwhile(setup, probed, run)):
        return replace(fitted, answers="out-of-fold", out_of_fold=answers or cross_validate_probe(setup, probed, run))
    return replace(fitted, descent=replace(descent, validation=probed.validation), answers="before-refit")
