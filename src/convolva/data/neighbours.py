"""Approximate nearest neighbours among unit vectors, by a forest of random projection trees.

Time grows as n log n. The libraries for this (Annoy, FAISS, pynndescent) need compiled code or take seconds to import.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from convolva.host.threads import in_threads

_EXACT = 40_000  # points, up to which comparing all of them is cheaper than the forest
_LEAF, _TREES = 2048, 6
_SAMPLED = 256  # points, to find a direction in which a node is spread wide
_BLOCK = 1 << 20  # products at a time


def nearest(
    views: np.ndarray, count: int, wanted: np.ndarray, kin: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each `wanted` item's first view: the `count` nearest items, the nearest view of each, and its cosine.

    `views` is items x views x dimensions. The nearest comes first, and a cosine of minus infinity fills a short row.
    Items with equal `kin` do not find each other.
    """
    items, each = views.shape[:2]
    points, rng = views.reshape(items * each, -1), np.random.default_rng(0)
    best, cosines = np.zeros((items, count), np.intp), np.full((items, count), -np.inf, np.float32)

    def search(leaf: np.ndarray) -> None:
        owners = leaf // each
        firsts = owners[(leaf % each == 0) & wanted[owners]]
        if not len(firsts):
            return
        others = np.ascontiguousarray(points[leaf].T)
        for asking in np.array_split(firsts, math.ceil(len(firsts) * len(leaf) / _BLOCK)):
            products = views[asking, 0] @ others
            if kin is not None:
                products[kin[asking, None] == kin[owners]] = -np.inf
            top, scores = _largest(products, owners, asking, count, each)
            merged = np.hstack([best[asking], leaf[top]]), np.hstack([cosines[asking], scores])
            best[asking], cosines[asking] = _distinct(*merged, each, count)

    everything = np.arange(len(points))
    for _ in range(1 if len(points) <= _EXACT else _TREES):
        leaves = [everything] if len(points) <= _EXACT else _leaves(points, everything, rng)
        list(in_threads(search, leaves))  # within a tree, each item asks in one leaf only
    return best // each, best % each, cosines


def once_each(pairs: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The rows by rising cost, without those whose pair has come before, whichever way round."""
    order = np.argsort(costs, kind="stable")
    return order[np.sort(np.unique(np.sort(pairs[order], 1) @ (1 << 32, 1), return_index=True)[1])]


def _leaves(points: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(members) <= _LEAF:
        yield np.sort(members)
        return
    some = points[rng.choice(members, _SAMPLED)]
    some -= some.mean(0)
    direction = rng.standard_normal(_SAMPLED, np.float32) @ some
    along = np.concatenate([points[part] @ direction for part in np.array_split(members, 1 + len(members) // _LEAF)])
    for half in np.array_split(members[np.argpartition(along, len(members) // 2)], 2):
        yield from _leaves(points, half, rng)


def _largest(
    products: np.ndarray, owners: np.ndarray, asking: np.ndarray, count: int, each: int
) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values of each row's largest products, one to an owner. `owners` is sorted.

    For so few, `argmax` several times over is much faster than `argpartition`.
    """
    rows, taken = np.arange(len(products)), asking
    columns, values = np.zeros((len(rows), count), np.intp), np.zeros((len(rows), count), np.float32)
    for rank in range(count):
        near = np.minimum(np.searchsorted(owners, taken)[:, None] + np.arange(each), len(owners) - 1)
        row, place = np.nonzero(owners[near] == taken[:, None])
        products[row, near[row, place]] = -np.inf
        columns[:, rank] = products.argmax(1)
        values[:, rank], taken = products[rows, columns[:, rank]], owners[columns[:, rank]]
    return columns, values


def _distinct(found: np.ndarray, scores: np.ndarray, each: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The best `count` points of each row, one to an item."""
    rows, order = np.arange(len(found))[:, None], np.lexsort((-scores, found // each))
    found, scores = found[rows, order], scores[rows, order]
    scores[:, 1:][found[:, 1:] // each == found[:, :-1] // each] = -np.inf
    order = np.argsort(-scores, 1, kind="stable")[:, :count]
    return found[rows, order], scores[rows, order]
