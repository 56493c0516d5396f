"""Scoring a network on the validation images while it trains."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import nn

from convolva import tasks
from convolva.data.tiles import Scene
from convolva.host.threads import thread_count
from convolva.inference.backend import Backend, Forward, float_maps
from convolva.inference.batches import batch_size, decoded
from convolva.inference.tiles import predict_tiles
from convolva.report.run_record import Epoch
from convolva.tasks.decoder import Predictions
from convolva.tasks.scorer import Statistic
from convolva.training.loader import ImageLoader, Loader
from convolva.training.setup import Setup

CLEARLY = 1.5  # standard errors of one score, or about two of the difference between two on the same images
_ROUNDS = 30


class Validator:
    """`loader` gives the validation images, or what frozen stages make of them for a network that starts there.

    Of images that are seen in tiles it gives only a crop each, for the loss. Their tiles go through `frozen`.
    """

    def __init__(
        self, setup: Setup, backend: Backend, loader: Loader | None = None, frozen: Forward | None = None
    ) -> None:
        self._setup, self._backend, self._indices, self._frozen = setup, backend, setup.validated, frozen
        self.loader = loader or ImageLoader(setup, self._indices, backend)
        self._scorer = tasks.named(setup.config.task).scorer
        self.held_out = bool(len(setup.images.val))  # and are not training images that stand in
        self._noise = 0.0  # of the headline metric that `validate` last gave

    def validate(self, network: nn.Module) -> dict[str, float]:
        """The mean loss, then the headline metric, then any others. A loss that is not finite comes alone."""
        total, store, scorer = 0.0, self._setup.images.store, self._scorer(self._setup.config)
        for indices, loss, maps in self._forward(network):
            total += loss * len(indices)
            if not math.isfinite(total):
                return {"loss": total}
            samples = iter(store.samples_at(indices))
            for predictions in self._predictions(network, indices, maps):
                scorer.update(predictions, list(islice(samples, len(predictions.images))))
        self._noise = _standard_error(scorer.resampling(), len(self._indices))
        return {"loss": total / len(self._indices)} | _floats(scorer.metrics())

    def predict(self, network: nn.Module) -> list[Predictions]:
        if self._setup.config.resize.tiled:
            return list(self._predictions(network, self._indices, []))
        return list(self.decode(maps for _, _, maps in self._forward(network)))

    def decode(self, maps: Iterable[Sequence[np.ndarray]]) -> Iterator[Predictions]:
        return decoded(self._setup.config, self._setup.images.store, self._indices, maps)

    def metrics(self, maps: Iterable[Sequence[np.ndarray]]) -> dict[str, float]:
        """From the raw maps of each batch of the validation images in turn."""
        samples = self._setup.images.store.samples_at(self._indices)
        return _floats(self._scorer.over(self._setup.config, self.decode(maps), samples).metrics())

    def keeps(self, new: Epoch, history: Sequence[Epoch]) -> bool:
        """The epoch just validated, unless an earlier one was clearly better. Among few images, luck picks the best."""
        if not (self.held_out and self._setup.steered):
            return True
        sign = -1 if self._scorer.lower_is_better else 1
        now, *before = (sign * next(iter(epoch.metrics.values())) for epoch in (new, *history) if epoch.metrics)
        return not any(score > now + CLEARLY * self._noise for score in before)

    def _predictions(self, network: nn.Module, indices: np.ndarray, maps: list[np.ndarray]) -> Iterable[Predictions]:
        """From these images' raw maps, unless those are only of crops."""
        config, store, backend = self._setup.config, self._setup.images.store, self._backend
        if not config.resize.tiled:
            return decoded(config, store, indices, [maps])

        def forward(pixels: np.ndarray, threads: int | None) -> list[np.ndarray]:
            early = map(torch.from_numpy, self._frozen(pixels, threads)) if self._frozen else None
            inputs = [backend.laid_out(one.to(backend.device)) for one in early or ()]
            with torch.no_grad(), backend.forward_pass():
                return [
                    one.cpu().numpy() for one in float_maps(network(*inputs or [backend.normalise(pixels, config)]))
                ]

        decoder, threads = tasks.named(config.task).decoder(config), thread_count()
        return (
            predict_tiles(decoder, sample.name, Scene.of(config.resize, sample.image), forward, 1, threads)
            for sample in store.samples_at(indices)
        )

    def _forward(self, network: nn.Module) -> Iterator[tuple[np.ndarray, float, list[np.ndarray]]]:
        """Each batch's places in the store, its mean loss and its raw maps."""
        count = len(self._indices)
        batches = math.ceil(count / (2 * batch_size(self._setup.config, self._backend)))
        for positions in np.array_split(np.arange(count), batches):
            batch = self.loader.batch(positions)
            with torch.no_grad():
                with self._backend.forward_pass():
                    outputs = float_maps(network(*batch.inputs))
                loss = self._setup.learner.loss(outputs, batch.targets).item()
            yield self._indices[positions], loss, [output.cpu().numpy() for output in outputs]


def _standard_error(statistic: Statistic, count: int) -> float:
    draws = np.array([statistic(rows) for rows in np.random.default_rng(0).integers(count, size=(_ROUNDS, count))])
    return float(draws[np.isfinite(draws)].std()) if np.isfinite(draws).any() else 0.0


def _floats(metrics: dict[str, float]) -> dict[str, float]:
    """Not NumPy's, because a checkpoint stores them as JSON."""
    return {name: float(value) for name, value in metrics.items()}
