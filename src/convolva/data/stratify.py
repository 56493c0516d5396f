"""Drawing a validation split: each class gets its share, and related images stay on one side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from convolva.data.duplicates import Families, members_of
from convolva.data.records import Sample, counted
from convolva.errors import InputError

# By how much of its share, or else by how many images, keeping similar images together may move a class, and the whole.
_CLASS_SLACK, _TOTAL_SLACK, _FEW = 0.3, 0.1, 2
_OVERSHOOT = 0.2  # of a class, which may be drawn on top of its share where that keeps all of its groups whole
_RUNAWAY = 0.6  # of a class. Beside a larger group, what is left to draw from would be the odd images.


def draw_validation(
    samples: Sequence[Sample], together: np.ndarray, similar: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Which samples are for validation. Those with equal `together` are never parted.

    Nor are the `similar` pairs, while each class comes near its share. The classes that do not are allowed ever
    smaller groups, which gives up the last and least similar pairs first.
    """
    drawn = _draw(samples, together, fraction, seed)
    if not len(similar):  # a checkpoint of format 1 relies on this
        return drawn
    totals = _content(samples)
    most = {name: (fraction + _OVERSHOOT) * total for name, total in totals.items()}
    shares = _content(_among(samples, _topped_up(samples, together, drawn, most)))
    groups = _grouped(samples, together, similar, {})
    contents = (_content([samples[index] for index in members]) for members in members_of(groups))
    off = {name for content in contents for name, count in content.items() if count > _RUNAWAY * totals[name]}
    largest: dict[str, float] = {}
    # Each draw moves other classes by chance, so the rounds are counted, or many classes would never all be content.
    for halvings in range(int(fraction * max(totals.values())).bit_length() + 3):
        if off:
            largest |= {name: 2 * fraction * totals[name] / 2**halvings for name in off}
            groups = _grouped(samples, together, similar, largest)
        try:
            drawn = _topped_up(samples, groups, _draw(samples, groups, fraction, seed), most)
        except InputError:
            off = set(totals)
            continue
        taken = _content(_among(samples, drawn))
        # A share that is half or double the one asked for does less harm than a leak.
        roomy = {name for name in totals if name not in largest and shares[name] / 2 <= taken[name] <= most[name]}
        off = {name for name in totals.keys() - roomy if _strays(taken[name], shares[name], _CLASS_SLACK)}
        if not off and _strays(
            sum(taken[name] for name in largest), sum(shares[name] for name in largest), _TOTAL_SLACK
        ):
            off = set(largest)
        if not off:
            break
    return drawn


def _topped_up(
    samples: Sequence[Sample], together: np.ndarray, drawn: np.ndarray, most: Mapping[str, float]
) -> np.ndarray:
    """`drawn`, with the smallest group of each class that has none, if no class then has more than its `most`."""
    drawn, totals, taken = drawn.copy(), _content(samples), _content(_among(samples, drawn))
    if len(taken) < len(totals):
        for members in sorted(members_of(together, ~drawn), key=len):
            content = _content([samples[index] for index in members])
            fits = all(taken[name] + count <= min(most[name], totals[name] - 1) for name, count in content.items())
            if fits and content.keys() - taken.keys():
                drawn[members] = True
                taken.update(content)
    return drawn


def _strays(count: int, share: int, slack: float) -> bool:
    return abs(count - share) > max(slack * share, _FEW) or count == 0 < share


def _among(samples: Sequence[Sample], chosen: np.ndarray) -> list[Sample]:
    return [samples[index] for index in np.flatnonzero(chosen).tolist()]


def _content(samples: Sequence[Sample]) -> Counter[str]:
    """How many of the images have each class. Those without any count under the empty name."""
    return Counter(name for sample in samples for name in set(sample.classes) or [""])


def _keypoints(samples: Sequence[Sample]) -> Counter[str]:
    return Counter(point.name for sample in samples for point in sample.subject.points if point.visible)


def _grouped(
    samples: Sequence[Sample], together: np.ndarray, similar: np.ndarray, largest: Mapping[str, float]
) -> np.ndarray:
    """`together`, joined by each pair in turn that leaves no more images of a class in one group than its `largest`."""
    groups = Families(int(together.max()) + 1)
    linked = members_of(together, np.isin(together, together[similar]))
    contents = {int(together[members[0]]): _content([samples[index] for index in members]) for members in linked}
    for pair in together[similar].tolist():
        low, high = sorted(map(groups.first, pair))
        if low == high:
            continue
        both = contents[low] + contents[high]
        if all(count <= largest.get(name, count) for name, count in both.items()):
            groups.join(low, high)
            contents[low] = both
    return groups.firsts()[together]


def _draw(samples: Sequence[Sample], together: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Choose whole groups for validation, so that each class comes near its share and keeps a training image.

    Each keypoint keeps one too, in which it is visible.

    scikit-learn's `StratifiedGroupKFold` takes one label an image and only fractions 1/k, and is slow to import.
    A checkpoint of format 1 relies on this to draw what it drew before.
    """
    groups = members_of(together)
    contents = [_content([samples[index] for index in group]) for group in groups]
    totals = _content(samples)
    wanted = {name: max(fraction * total, 1) for name, total in totals.items()}
    taken = dict.fromkeys(totals, 0)
    points_left = _keypoints(samples)

    def points(group: int) -> Counter[str]:
        return _keypoints([samples[index] for index in groups[group]] if points_left else ())

    def spares_training(group: int) -> bool:
        classes = all(taken[name] + count < totals[name] for name, count in contents[group].items() if name)
        return classes and all(count < points_left[name] for name, count in points(group).items())

    def helps(content: Counter[str]) -> bool:
        """Whether taking this group lowers the squared relative distance of the classes from their shares."""
        return sum(n * (2 * (taken[name] - wanted[name]) + n) / totals[name] ** 2 for name, n in content.items()) < 0

    # Rare classes choose first, while there is still room for the common ones that come with them.
    order = np.random.default_rng(seed % 2**64).permutation(len(groups)).tolist()
    order.sort(key=lambda group: min(totals[name] for name in contents[group]))
    drawn = np.zeros(len(samples), bool)
    room = len(samples)
    for group in order:
        if len(groups[group]) < room and helps(contents[group]) and spares_training(group):
            drawn[groups[group]] = True
            room -= len(groups[group])
            points_left.subtract(points(group))
            for name, count in contents[group].items():
                taken[name] += count
    if not drawn.any():
        spare = [groups[group] for group in order if len(groups) > 1 and spares_training(group)]
        if not spare:
            raise InputError(
                f"no validation split can be drawn from {counted(len(samples), 'training image')} in "
                f"{counted(len(groups), 'group')} (duplicates count as one): each class or keypoint needs one to "
                "learn from, and there are no more. Add images, pass --val DATA, or do without by --val 0"
            )
        drawn[min(spare, key=len)] = True
    return drawn
