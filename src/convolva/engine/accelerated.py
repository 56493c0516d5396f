"""The module that `accelerate` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from convolva.engine.runner import Runner, obstacle
from convolva.graph import torch_internals
from convolva.graph.calls import Caller, name_of, tensors_in
from convolva.graph.modules import copy_of
from convolva.host.precision import Precision


def _asking(name: str) -> Any:
    """A method that is the original module's."""
    return lambda self, *args, **kwargs: getattr(self._original, name)(*args, **kwargs)


def _changing(name: str) -> Any:
    """The same, for one that returns its module."""

    def method(self: Accelerated, *args: Any, **kwargs: Any) -> Accelerated:
        getattr(self._original, name)(*args, **kwargs)
        return self

    return method


def unwrapped(module: nn.Module) -> nn.Module:
    return module._original if isinstance(module, Accelerated) else module


class Accelerated(nn.Module):
    """Stands in for a module, with the same parameters, buffers, children and attributes."""

    _original: nn.Module
    _precision: Precision
    _runner: Runner

    def __init__(self, module: nn.Module, precision: Precision) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
        torch_internals.share_state(self, module := unwrapped(module))
        vars(self).update(_original=module, _precision=precision, _runner=Runner(precision))
        del self.training  # so that it is read from the original

    # The module may have overridden any of these, or hooked it.
    train, eval, apply, _apply = map(_changing, ("train", "eval", "apply", "_apply"))
    parameters, named_parameters, named_modules = map(_asking, ("parameters", "named_parameters", "named_modules"))
    state_dict, load_state_dict = map(_asking, ("state_dict", "load_state_dict"))
    _load_from_state_dict = _asking("_load_from_state_dict")
    __getitem__, __setitem__, __len__ = map(_asking, ("__getitem__", "__setitem__", "__len__"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "forward" or "_original" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._original, name, value)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None}  # machine code cannot be copied or pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runner=Runner(state["_precision"]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self._original, args, kwargs)

    def fallbacks(self, *args: Any, **kwargs: Any) -> list[str]:
        """What a call with these arguments leaves to PyTorch, in the present mode. It calls a copy of the module."""
        if reason := obstacle((args, kwargs)):
            return [f"everything: {reason}"]
        module, args, kwargs = copy_of((self._original, args, kwargs), self._original)
        caller, found = Caller(module), list[str]()

        def note(function: Any, arguments: Sequence[Any]) -> None:
            # Counting batches is not worth a line, and nor is drawing a number for each image.
            if any(x.is_floating_point() and x.shape[1:] != (1, 1, 1) for x in tensors_in(arguments)):
                found.append(f"{caller()}: {name_of(function)}".removeprefix(": "))

        with torch.random.fork_rng(devices=[]):
            Runner(self._precision)(module, args, kwargs, note)
        return found
