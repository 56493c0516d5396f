"""What a task does to learn: a recipe, a head, targets and a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from convolva import nets
from convolva.tasks.config import Config, Settings, TaskPart
from convolva.tasks.network import Head, ProbeSite, TaskNetwork

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Instance, Sample
    from convolva.data.resize import Placement
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.choices import Choices, ProbeScore, Question, TrialRows
    from convolva.tasks.evaluation import Mistake
    from convolva.tasks.options import Options
    from convolva.tasks.recipe import Recipe


class Learner(TaskPart[Settings], ABC):
    """`dataset` holds the samples that are trained on."""

    losses: ClassVar[tuple[str, ...]]  # what `--loss` may name
    extras: ClassVar[tuple[str, ...]] = ()  # which of the recipe's dropout, label_smoothing and balance it follows
    renewed: ClassVar[tuple[str, ...]] = ()  # the settings that no weight depends on, which `--from` chooses again
    small_backbone: ClassVar[str]
    questions: ClassVar[tuple[Question, ...]] = ()  # for trials to decide, in this order
    # Fields of `Augmentation` that only some images allow. Trials turn them on, in this order.
    turns: ClassVar[tuple[str, ...]] = ("flip_vertical", "quarter_turns")
    trial_images: ClassVar[int] = 0
    mosaic: ClassVar[bool] = False  # the loss ignores what lies beyond an image, so a crop may show another there

    def __init__(self, config: Config, recipe: Recipe, dataset: Dataset) -> None:
        super().__init__(config)
        self.recipe, self.dataset = recipe, dataset

    @classmethod
    @abstractmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        """The recipe for this data, which comes without its test split. A choice that it ignores gets no trial.

        The options that are named after a field of the recipe, and `flip` and `rotate`,
        overrule the proposal afterwards, so read them only where other choices depend on them. `size`, the longer
        side, is the task's to honour. `transfer` is "none" for a network that has no pretrained weights.
        """

    @staticmethod
    @abstractmethod
    def head(config: Config, settings: Settings, backbone: nets.Network) -> Head:
        """A new head. It is built again from the configuration alone whenever a model is loaded.

        A layer with outputs for each name has them name by name, after any that all the names share.
        """

    @abstractmethod
    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        """What the loss needs for one batch, moved as its pixels were: first placed, then warped.

        The first axis of each array is the batch.
        """

    @abstractmethod
    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        """The mean loss of a batch. The maps are float32, and the targets are on their device."""

    def trial_rows(
        self,
        outputs: Sequence[np.ndarray],
        targets: Mapping[str, np.ndarray],
        generators: Sequence[np.random.Generator],
    ) -> TrialRows:
        """Of a batch, from the outputs of `trial_network`. Each image has a generator."""
        raise NotImplementedError("A task with `questions` has to say what their trials regress.")

    def trial_network(self, network: TaskNetwork) -> nn.Module:
        """The frozen part whose features a trial reads."""
        return network.before(len(network.stages))

    def solves_trial(self, predicted: np.ndarray, values: np.ndarray) -> bool:
        """Whether these answers to a trial's rows leave nothing for a costlier recipe to gain."""
        return False

    @property
    def window(self) -> tuple[int, int] | None:
        """The height and width that `crop` narrows the input to, if it does."""
        return None

    def crop(
        self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp, seed: tuple[int, ...]
    ) -> Warp:
        """The warp of a training batch. A task may narrow it to the part of each image that matters most.

        With tiles it has to, and `placements` are then of the scaled images.
        """
        return warp

    def classified(self, sample: Sample) -> Sequence[Instance]:
        """What it learns the class of in an image: objects, or with no box the image. Flips are tested on these."""
        return ()

    @property
    def learns_absence(self) -> bool:
        """Whether the lack of a label teaches it that the class is not there."""
        return True

    def batch_metrics(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Figures of a training batch, each a mean over its images, to show beside the loss."""
        return {}

    def regularise(self, network: TaskNetwork) -> None:
        """Set whatever layers of the network the recipe decides, such as dropout."""

    def probe_site(self, network: TaskNetwork) -> ProbeSite | None:
        """Where the network's one output is a dense layer on a feature vector, those two.

        Training then fits a linear probe before it fine-tunes, and looks for wrong labels.
        """
        return None

    def suspects(self, features: Tensor, samples: Sequence[Sample]) -> list[Mistake]:
        """The samples whose labels look wrong, the likeliest first, from the features at its `probe_site`."""
        return []

    def revise(self, network: TaskNetwork, probe: ProbeScore | None, options: Options) -> Recipe:
        """The recipe on seeing the network, and a linear probe's score where the transfer mode is still open.

        The user's options overrule this one too.
        """
        return self.recipe

    @classmethod
    def build(cls, config: Config, weights: nets.Weights | None = None) -> TaskNetwork:
        """A new head, on a backbone with these weights or with random ones."""
        channels, height, width = config.shape
        backbone = nets.create(config.network, len(config.names), channels, (height, width), weights=weights)
        return TaskNetwork(backbone.stages, cls.head(config, cls.settings_of(config), backbone))

    @classmethod
    def outline(cls, config: Config) -> TaskNetwork:
        """To be filled by `load_state_dict(state, assign=True)`, so no time goes into the backbone's random weights."""
        backbone = nets.outline(config.network, len(config.names), config.shape[0], config.shape[1:])
        return TaskNetwork(backbone.stages, cls.head(config, cls.settings_of(config), backbone))
