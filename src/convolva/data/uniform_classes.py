"""Classes whose images all look alike, as shots of one product off a production line do.

No comparison of two such shots tells them from copies: a part that lies a little askew is a rotated copy, and a
sensor's noise is like compression's. The rest of the class does. A copy is more like its original than the other
images are, so a likeness that most of the class shares is evidence of nothing.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from convolva.data.duplicates import Fingerprints, joined, members_of
from convolva.data.splits import given_sides
from convolva.data.store import Store

_PAIR = 2  # two images that are alike say nothing of their class, however small it is


def without_uniform_classes(
    store: Store, unedited: np.ndarray, duplicates: np.ndarray, similar: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same relations, where the duplicates in a set that fills a class are only similar, unless surely copies."""
    sets = joined(len(store), [*enumerate(duplicates.tolist()), *similar.tolist()])
    copies = _sure_copies(store.fingerprints, unedited)
    shots = np.unique(copies)
    uniform = np.isin(sets, sets[shots[_typical(store, shots, sets)]])
    parted = shots[uniform[shots]]
    similar = np.concatenate([_with_earliest(store, parted, unedited[parted]), similar])
    return np.where(uniform, copies, unedited), np.where(uniform, copies, duplicates), similar


def _with_earliest(store: Store, shots: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Each shot, paired with one from the earliest split of its family, so that those in later splits are marked."""
    order = np.argsort(given_sides(store.samples_at(shots)), kind="stable")
    shots = shots[order]
    pairs = [(first, other) for first, *others in members_of(families[order]) for other in others]
    return shots[np.array(pairs, np.intp).reshape(-1, 2)]


def _typical(store: Store, shots: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Whether the set of each of the shots holds most of those of every class that it shows."""
    keys = [[(sets[shot], name) for name in set(store.samples[shot].classes) or [""]] for shot in shots.tolist()]
    in_set, in_all = Counter(key for own in keys for key in own), Counter(name for own in keys for _, name in own)
    return np.array([all(in_set[one, name] > max(in_all[name] / 2, _PAIR) for one, name in own) for own in keys])


def _sure_copies(prints: Fingerprints, unedited: np.ndarray) -> np.ndarray:
    """`unedited`, less what may be another shot: one camera gives other pixels, at one size and one quality."""
    pairs = []
    for family in members_of(unedited, np.bincount(unedited)[unedited] > 1):
        formats = [(*prints.sizes[index].tolist(), prints.coarseness[index]) for index in family]
        usual = Counter(formats).most_common(1)[0][0]
        original, first = family[formats.index(usual)], dict[bytes, int]()
        for index, own in zip(family, formats, strict=True):
            twin = first.setdefault(prints.thumbnails[index].tobytes(), index)
            pairs.append((index, twin if own == usual or twin != index else original))
    return joined(len(unedited), pairs)
