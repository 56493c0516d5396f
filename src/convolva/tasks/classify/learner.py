"""The head and the loss of a classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from convolva.data.records import Instance
from convolva.errors import InputError
from convolva.tasks.choices import BACKBONE, DEPTH, SIZE, Choices, ProbeScore, TrialRows
from convolva.tasks.classify import recipes
from convolva.tasks.classify.decoder import TOP
from convolva.tasks.classify.labels import class_indices, label_matrix
from convolva.tasks.classify.settings import ClassifySettings
from convolva.tasks.classify.suspects import find_suspects
from convolva.tasks.learner import Learner
from convolva.tasks.network import Head, LinearHead, ProbeSite, TaskNetwork

if TYPE_CHECKING:
    from convolva import nets
    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Sample
    from convolva.data.resize import Placement
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.config import Config
    from convolva.tasks.evaluation import Mistake
    from convolva.tasks.options import Options
    from convolva.tasks.recipe import Recipe


class _LastTwo(Head):
    """A classifier's feature vector, and the mean of each channel of the stage before."""

    def __init__(self, head: LinearHead) -> None:
        super().__init__()
        self.taps, self.pool = (head.taps[0] - 1, head.taps[0]), head.pool

    def forward(self, earlier: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        return self.pool(last), earlier.mean((2, 3))


class ClassifyLearner(Learner[ClassifySettings]):
    settings_type = ClassifySettings
    losses = ("cross-entropy",)
    extras = ("dropout", "label_smoothing", "balance")
    renewed = ("multi_label",)
    small_backbone = recipes.BACKBONE
    questions = (SIZE, BACKBONE, DEPTH)
    trial_images = 200

    def __init__(self, config: Config, recipe: Recipe, dataset: Dataset) -> None:
        super().__init__(config, recipe, dataset)
        self.multi_label = self.settings.multi_label
        counts = recipes.class_sizes(dataset)
        if not self.multi_label and np.count_nonzero(counts) < 2:
            raise InputError(
                f"{dataset.source}: every readable training image is of the class {config.names[counts.argmax()]}, "
                "and a classifier needs two classes or more. Give each class a folder of its own, side by side."
            )
        self.weights = np.ones(len(counts), np.float32)
        if recipe.balance:
            # Each class weighs as much as any other, or each label's images as much as the rest.
            total = len(dataset.samples)
            share = np.maximum(total - counts, 1) if self.multi_label else total / np.count_nonzero(counts)
            self.weights[:] = share / np.maximum(counts, 1)

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        return recipes.propose(dataset, statistics, options, choices)

    def revise(self, network: TaskNetwork, probe: ProbeScore | None, options: Options) -> Recipe:
        return recipes.revise(self.recipe, len(self.dataset.samples), network, probe, options)

    @staticmethod
    def head(config: Config, settings: ClassifySettings, backbone: nets.Network) -> LinearHead:
        return LinearHead(len(backbone.stages) - 1, backbone.pool, backbone.classifier)

    def classified(self, sample: Sample) -> Sequence[Instance]:
        return [Instance(label) for label in sample.labels]

    @property
    def learns_absence(self) -> bool:
        return self.multi_label

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        if self.multi_label:
            labels = label_matrix(samples, self.config.names)
            return {"labels": labels.astype(np.float32), "weights": np.where(labels, self.weights, np.float32(1))}
        classes = class_indices(samples, self.config.names)
        return {"classes": classes, "weights": self.weights[classes]}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        logits, smoothing = maps[0], self.recipe.label_smoothing
        if self.multi_label:
            wanted = targets["labels"] * (1 - smoothing) + smoothing / 2
            total = functional.binary_cross_entropy_with_logits(logits, wanted, targets["weights"], reduction="sum")
            return total / len(logits)
        losses = functional.cross_entropy(logits, targets["classes"], reduction="none", label_smoothing=smoothing)
        return (losses * targets["weights"]).mean()

    def trial_network(self, network: TaskNetwork) -> nn.Module:
        return TaskNetwork(network.stages, _LastTwo(cast(LinearHead, network.head)))

    def trial_rows(
        self,
        outputs: Sequence[np.ndarray],
        targets: Mapping[str, np.ndarray],
        generators: Sequence[np.random.Generator],
    ) -> TrialRows:
        labels = targets["labels"] if self.multi_label else np.equal.outer(targets["classes"], range(len(self.weights)))
        return TrialRows(outputs[0][:, None], labels[:, None].astype(np.float32), outputs[1][:, None])

    def solves_trial(self, predicted: np.ndarray, values: np.ndarray) -> bool:
        answers = predicted > 0.5 if self.multi_label else predicted == predicted.max(-1, keepdims=True)
        return bool((answers == values).all(-1).mean() >= recipes.NEARLY_PERFECT)

    def regularise(self, network: TaskNetwork) -> None:
        cast(LinearHead, network.head).dropout.p = self.recipe.dropout

    def probe_site(self, network: TaskNetwork) -> ProbeSite:
        return ProbeSite(network.embedding(), cast(LinearHead, network.head).dense)

    def suspects(self, features: Tensor, samples: Sequence[Sample]) -> list[Mistake]:
        return find_suspects(features.numpy(), samples, self.config.names, self.multi_label)

    def batch_metrics(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.multi_label:
            return {}
        right = maps[0].topk(min(TOP, maps[0].shape[1])).indices == targets["classes"][:, None]
        return {"accuracy": right[:, 0].float().mean(), "top5": right.any(1).float().mean()}
