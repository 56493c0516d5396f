"""A feature vector for each image, from a network that is not learning."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import nn

from convolva.data.store import Store
from convolva.inference.batches import batch_size, in_batches
from convolva.tasks.config import Config
from convolva.training.run import TrainingRun


def feature_vectors(
    network: nn.Module,
    config: Config,
    store: Store,
    indices: np.ndarray,
    run: TrainingRun,
    at_hand: Mapping[int, np.ndarray],
) -> np.ndarray:
    """Those that are `at_hand`, by place in the store, are not computed again."""
    missing = [index for index in indices.tolist() if index not in at_hand]
    computed = iter(_computed(network, config, store, np.array(missing), run) if missing else ())
    return np.array([at_hand[index] if index in at_hand else next(computed) for index in indices.tolist()], np.float32)


def _computed(network: nn.Module, config: Config, store: Store, indices: np.ndarray, run: TrainingRun) -> np.ndarray:
    forward, features = run.backend.forward(lambda: network, config), np.empty((0, 0), np.float32)
    size, done = batch_size(config, run.backend), 0
    with run.progress("Computing features", len(indices)) as advance:
        for batch in in_batches(lambda some, threads: forward(store.take(some), threads)[0], indices, size):
            features = features if done else np.empty((len(indices), batch.shape[1]), np.float32)
            features[done : done + len(batch)] = batch
            done += len(batch)
            advance(len(batch))
    return features
