"""Copying a model's weights into a network for other classes or keypoints."""

from __future__ import annotations

from dataclasses import replace

from convolva import tasks
from convolva.errors import InputError
from convolva.model import Model
from convolva.tasks.config import Config
from convolva.tasks.network import TaskNetwork


def grafted(old: Model, config: Config) -> TaskNetwork:
    """The network of `config`, with every weight of `old`.

    A new name's rows start as the mean of the old names', which already tells a thing from the background.
    """
    network = tasks.named(config.task).learner.build(config)
    theirs, ours, each = old.build().state_dict(), network.state_dict(), _rows_for_a_name(config, network)
    places = {name: place for place, name in enumerate(old.config.names)}
    known = [row for row, name in enumerate(config.names) if name in places]
    sources = [places[config.names[row]] for row in known]
    shapes = [
        {key: tensor.shape[1:] if key in each else tensor.shape for key, tensor in state.items()}
        for state in (theirs, ours)
    ]
    if shapes[0] != shapes[1]:
        _, height, width = old.config.shape
        raise InputError(
            f"The layers of {old.title} fit only its own input of {width}x{height} pixels. "
            "Leave out --size, or leave out --from to start again."
        )
    for key, tensor in ours.items():
        if key not in each:
            tensor.copy_(theirs[key])
            continue
        shared = len(tensor) - each[key] * len(config.names)
        tensor[:shared] = theirs[key][:shared]
        new, saved = (one[shared:].unflatten(0, (-1, each[key])) for one in (tensor, theirs[key]))
        new[:] = saved.mean(0)
        new[known] = saved[sources]
    return network


def _rows_for_a_name(config: Config, network: TaskNetwork) -> dict[str, int]:
    """By the key of each tensor that has such rows, how many a head with one name more would add."""
    wider = tasks.named(config.task).learner.outline(replace(config, names=(*config.names, "")))
    more = wider.head.state_dict(prefix="head.")
    ours = network.state_dict()
    return {key: len(tensor) - len(ours[key]) for key, tensor in more.items() if tensor.shape != ours[key].shape}
