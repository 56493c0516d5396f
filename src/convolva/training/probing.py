"""What a feature vector for each image is good for: a linear probe, and a search for wrong labels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from convolva.report.run_record import Epoch
from convolva.tasks.decoder import Predictions
from convolva.tasks.evaluation import Mistake
from convolva.tasks.network import ProbeSite
from convolva.training.features import feature_vectors
from convolva.training.linear_probe import Examples, LinearProbe, Solution
from convolva.training.loader import ImageLoader, tensors
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup
from convolva.training.validator import Validator
from convolva.training.wide_probe import WIDE, WideProbe


@dataclass(frozen=True)
class Probed:
    """A linear probe that is fitted to the training images, and installed as the network's last layer."""

    site: ProbeSite
    examples: Examples  # of the training and then the validation images
    probe: LinearProbe
    solution: Solution
    epoch: Epoch
    validation: list[Predictions]

    def refit(self) -> None:
        """To the validation images too."""
        self.probe.install(self.probe.refit(self.solution), self.site.dense)


def fit_probe(setup: Setup, site: ProbeSite, run: TrainingRun) -> Probed:
    train, learner, validator = setup.images.train, setup.learner, Validator(setup, run.backend)
    examples = features_of(setup, site, run)
    outputs, inheritance = site.dense.out_features, setup.inheritance
    if inheritance and not inheritance.anew:
        probe = LinearProbe(examples, len(train), outputs, learner.loss)
        probe.centre_on(site.dense, np.isin(setup.config.names, inheritance.origin.config.names))
    else:
        probe = (WideProbe if outputs > WIDE else LinearProbe)(examples, len(train), outputs, learner.loss)
    with run.progress("Fitting the head", probe.steps) as advance:
        solution = probe.choose(advance)
    probe.install(solution, site.dense)

    figures = learner.batch_metrics([solution.outputs(probe.train.features)], probe.train.targets)
    on_train = {"loss": probe.loss(solution, probe.train)} | {name: value.item() for name, value in figures.items()}
    validated = probe.val if len(probe.val) else probe.train[np.isin(train, setup.validated)]
    maps, loss = [[solution.outputs(validated.features).numpy()]], probe.loss(solution, validated)
    on_val = {"loss": loss} | (validator.metrics(maps) if math.isfinite(loss) else {})
    epoch = Epoch(0, on_train, on_val if len(probe.val) else {}, 0.0, run.clock.seconds())
    return Probed(site, examples, probe, solution, epoch, list(validator.decode(maps)))


def find_suspects(setup: Setup, examples: Examples) -> list[Mistake]:
    """The images whose labels these features, from `features_of`, speak against."""
    return setup.learner.suspects(examples.features, setup.images.store.samples_at(setup.known))


def features_of(setup: Setup, site: ProbeSite, run: TrainingRun) -> Examples:
    """Of the training and then the validation images."""
    known = setup.known
    features = feature_vectors(site.features, setup.config, setup.images.store, known, run, setup.features)
    loader = ImageLoader(setup, known, run.backend)
    targets = loader.targets(positions := np.arange(len(known)), loader.warp(positions, None))
    return Examples(torch.from_numpy(features), tensors(targets, torch.device("cpu")))
