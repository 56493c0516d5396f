"""From choices to recipes, from recipes to networks, and from those to setups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
import torch

from convolva import nets, tasks
from convolva.data.first_release import for_training, released_resize
from convolva.data.prepare import Prepared
from convolva.data.records import Dataset, Sample
from convolva.data.resize import Resize
from convolva.data.statistics import DatasetStatistics, pixel_moments
from convolva.data.store import Store, decode
from convolva.errors import InputError
from convolva.host.console import note
from convolva.model import Model, folder
from convolva.model.weights import normalisation
from convolva.nets.files import Unavailable
from convolva.tasks.choices import Choices
from convolva.tasks.config import Config
from convolva.tasks.network import TaskNetwork
from convolva.tasks.recipe import Recipe
from convolva.training.grafting import grafted
from convolva.training.origin import Origin
from convolva.training.recipes import propose_recipe
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup, spread

_SAMPLED = 256  # images, to measure their mean and spread


class Builder:
    """`dataset` has no test split. A recipe, and its network, are made once, however often they are asked for."""

    def __init__(self, task: tasks.Task, dataset: Dataset, statistics: DatasetStatistics, run: TrainingRun) -> None:
        self._task, self._dataset, self._statistics, self._run = task, dataset, statistics, run
        self._drafts: dict[str, tuple[Config, TaskNetwork]] = {}
        self._recipes: dict[Choices, Recipe] = {}
        self._large_only = False

    def propose(self, choices: Choices) -> Recipe:
        choices = replace(choices, large=choices.large or self._large_only)
        if choices not in self._recipes:
            start, data = self._run.start, (self._dataset, self._statistics)
            self._recipes[choices] = propose_recipe(self._task.learner, *data, start.options, choices, start.origin)
        return self._recipes[choices]

    def first_recipe(self) -> Recipe:
        """The cautious one. Offline, the large backbone's weights may be the only ones at hand."""
        try:
            self.draft(self.propose(Choices()))
        except Unavailable as error:
            self._large_only = True
            try:
                self.draft(self.propose(Choices()))
            except Unavailable:
                raise error from None
        return self.propose(Choices())

    def draft(self, recipe: Recipe) -> tuple[Config, TaskNetwork]:
        """Without pretrained weights, the configuration still lacks its normalisation."""
        if (key := repr((recipe.model, recipe.size, recipe.tiling, recipe.settings))) not in self._drafts:
            # Its random weights do not depend on which others were drafted before it.
            torch.default_generator.manual_seed(self._run.seed)
            origin = self._run.start.origin
            self._drafts[key] = self._continued(recipe, origin) if origin else self._new(recipe)
        return self._drafts[key]

    def _new(self, recipe: Recipe) -> tuple[Config, TaskNetwork]:
        start, statistics = self._run.start, self._statistics
        weights = None if recipe.transfer == "none" else _starting_weights(recipe.model, self._run)
        channels = 1 if statistics.grey and not weights else 3
        resize = Resize(
            *recipe.size, recipe.fit, channels, statistics.levels, statistics.exposures, tiling=recipe.tiling
        )
        if start.format == 1 and start.progress:
            resize = released_resize(resize, self._dataset.samples, pretrained=bool(weights))
        names = self._dataset.names
        config = Config(self._task.name, recipe.model, names, start.resize or resize, (), (), settings=recipe.settings)
        config = replace(config, legend=self._dataset.legend, ignore=tuple(self._run.options.ignore or ()))
        if weights:
            config = replace(config, mean=weights.mean, std=weights.std, pretrained=weights.provenance)
        return config, self._task.learner.build(config, weights)

    def _continued(self, recipe: Recipe, origin: Origin) -> tuple[Config, TaskNetwork]:
        """The calibration and the thresholds are not kept: they are fitted again."""
        old, names = origin.config, self._dataset.names
        resize = replace(old.resize, height=recipe.size[0], width=recipe.size[1], tiling=recipe.tiling)
        config = Config(old.task, old.network, names, resize, old.mean, old.std, settings=recipe.settings)
        model = Model.from_weights(old, origin.weights, self._run.backend, Path(origin.title))
        ignore = tuple(dict.fromkeys([*old.ignore, *(self._run.options.ignore or ())]))
        config = replace(config, pretrained=old.pretrained, legend=self._dataset.legend, ignore=ignore)
        return config, grafted(model, config)

    def setup(self, recipe: Recipe, images: Prepared) -> Setup:
        """The images are decoded again if the recipe has another size."""
        config, network = self.draft(recipe)
        images = replace(images, store=self.as_seen_by(config, images.store))
        if not config.mean:  # with no pretrained weights to follow, the training images standardise the input
            mean, std = pixel_moments(images.store.inputs([index]) for index in spread(images.train, _SAMPLED))
            config = replace(config, mean=mean, std=std)
        trained = replace(self._dataset, samples=tuple(images.store.samples_at(images.train)))
        learner = self._task.learner(config, recipe, trained)
        learner.regularise(network)
        return Setup(network, learner, images, fingerprint="")

    def trial_setup(self, images: Prepared, recipe: Recipe, indices: np.ndarray) -> Setup:
        """To train on the images at `indices`, which are the only ones that are decoded for another size."""
        if (resize := for_training(self.draft(recipe)[0].resize)) == images.store.resize:
            return self.setup(recipe, replace(images, train=indices))
        store = self._decoded(images.store.samples_at(indices), resize)
        return self.setup(recipe, replace(images, store=store, train=np.arange(len(indices))))

    def as_seen_by(self, config: Config, store: Store) -> Store:
        resize = for_training(config.resize)
        return store if resize == store.resize else self._decoded(store.samples, resize)

    def _decoded(self, samples: Sequence[Sample], resize: Resize) -> Store:
        with self._run.progress("Reading images", len(samples)) as advance:
            store = decode(samples, resize, advance)
        if store.left_out:
            raise InputError(f"{store.left_out[0].name} changed while it was being read. Run the command again.")
        return store


def _starting_weights(network: str, run: TrainingRun) -> nets.Weights:
    """A run keeps the normalisation that it began with: the checkpoint's, or the network's usual one."""
    weights = nets.weights_for(network, run.options.weights)
    if run.start.progress:
        return weights.normalised(*run.start.normalisation or (weights.mean, weights.std))
    if not weights.file:
        return weights
    record, (head, own) = folder.weights_record(weights.file), _glance(weights.file)
    if head & {"pyramid", "where", "path"}:
        raise InputError(
            f"{weights.file} holds a whole model that finds boxes, masks or keypoints, and --weights takes a "
            "classifier's. To go on from that model, give its folder: "
            f"--from {weights.file.parent if record else 'MODEL'}."
        )
    if own and not record:
        return weights.normalised(*own)
    if "dense" in head and not record and run.show:
        note(
            f"{weights.file} is of release 0.1.0 and away from its {folder.CONFIG}, so "
            " it is taken to expect ImageNet's normalisation. "
            "That is wrong for a model that was trained from scratch: give its folder to --from."
        )
    return record or weights


def _glance(file: Path) -> tuple[set[str], tuple[Sequence[float], Sequence[float]] | None]:
    """What tells a model of ours: the names within `head`, and its normalisation. Loading explains any other file."""
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            head = {key.split(".")[1] for key in list(tensors.keys()) if key.startswith("head.")}
            return head, normalisation(tensors.metadata())
    except (OSError, ValueError, safetensors.SafetensorError):
        return set(), None
