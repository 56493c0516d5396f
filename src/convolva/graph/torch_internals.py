"""Everything private to PyTorch that Convolva relies on. When a new release breaks something, look here first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

__all__ = ["StorageWeakRef", "TreeSpec", "tree_flatten", "tree_leaves", "tree_unflatten"]

_C: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])

# Functions

aten: Any = torch.ops.aten  # to repeat a call, on which any patch has had its effect
BUILTIN_MODULES = _C._nn, import_module("torch._VF")  # where `functional` finds what `torch` does not have
DISPATCHERS: Any = torch._jit_internal.boolean_dispatched  # such as `max_pool2d`, with the two that each chooses from
TENSOR_BASE, TENSOR_MODULE = _C.TensorBase, import_module("torch._tensor")  # its methods in C++, and in Python

# Modules

# Where the Python is that calling a layer of `torch.nn` runs.
LAYER_MODULES = "torch.nn.modules.", "torch.nn.functional", "torch._jit_internal"

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_STATE = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, hooks) for hooks in _HOOKS]


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def share_state(module: nn.Module, other: nn.Module) -> None:
    """Give `module` the very parameters, buffers and children of `other`, now and whatever becomes of them."""
    vars(module).update({name: getattr(other, name) for name in _STATE})


# Tensors

UNSEEN = "An accelerated result was used where Convolva could not see it. Clone it first."
# Some releases have this only in their CUDA builds. Without it, reading a tensor without memory crashes.
GUARDS_READS = hasattr(_C, "_set_storage_data_ptr_access_error_msg")

version: Callable[[Tensor], int] = attrgetter("_version")  # how often it has been written in place
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")


def is_plain(x: Tensor) -> bool:
    """Whether its values are in its memory as they are, which they are not for a subclass or under `vmap`."""
    return type(x) in (Tensor, nn.Parameter) and _C._has_storage(x) and not x.is_neg() and not x._is_zerotensor()


def layout_test(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Whether each still has its class, type, device, shape, strides, flags and `requires_grad`."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(guards.check, *tensors)


def without_memory(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A float32 tensor on the CPU, of which views can be made. Where PyTorch `GUARDS_READS`, a read raises an error."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    nowhere = _C._construct_storage_from_data_pointer(0, torch.device("cpu"), 4 * extent)
    x = torch.empty(0, dtype=torch.float32, device="cpu").set_(nowhere, 0, tuple(shape), tuple(strides))
    if GUARDS_READS:
        _C._set_storage_data_ptr_access_error_msg(storage_id(nowhere), UNSEEN)
    return x


def unwritable_like(template: Tensor) -> tuple[Tensor, StorageWeakRef]:
    """With untouched memory of its own, which cannot be written or exported, and a weak reference to that."""
    x = torch.empty_strided(template.shape, template.stride(), dtype=torch.float32, device="cpu")
    _C._set_throw_on_mutable_data_ptr(x)
    return x, StorageWeakRef(x.untyped_storage())


def explain(error: BaseException | None) -> None:
    """PyTorch blames `torch.compile` when it refuses the address of such a tensor."""
    if isinstance(error, RuntimeError) and str(error).startswith("Cannot access data pointer of Tensor (e.g. Fake"):
        error.add_note(UNSEEN)


@contextmanager
def unchanged_versions(tensors: Sequence[Tensor], views: Sequence[Tensor]) -> Iterator[None]:
    """Hide writes in place from the version counters, and still have the `views` follow their new histories."""
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors)):
        yield
        _ = [view.grad_fn for view in views]  # a view renews it when it finds the version changed
    _ = [view.grad_fn for view in views]


# Modes

SET_GRAD_ENABLED = "_set_grad_enabled"  # the name under which a function mode sees `no_grad` and its kin

no_function_modes: Callable[[], Any] = _C.DisableTorchFunction
no_subclass_functions: Callable[[], Any] = _C.DisableTorchFunctionSubclass
no_dispatch_modes: Callable[[], Any] = _C._DisableTorchDispatch


def function_modes() -> list[Any]:
    """Those of this thread, but for the one that only sets the default device."""
    return [mode for mode in torch.overrides._get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]


def never_compiled(function: Function) -> Function:
    """Hide it, and all that it calls, from `torch.compile`. Unlike `torch.compiler.disable`, this imports nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def leave_compiled_code() -> None:
    """Where `torch.compile` is tracing a mode's handler, have it make the call eagerly, so that the mode hears it."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


class DispatchHook(TorchDispatchMode):
    """Has `handler(operator, args, kwargs)` make each call of an ATen operator on this thread, from C++ too."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    # PyTorch's own also set global flags, which are wrong once two threads do so.

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *exception: Any) -> None:
        _C._pop_torch_dispatch_stack(None)

    def unheard(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call at full speed, unless it is from inside the handler or under another mode."""
        if _C._len_torch_dispatch_stack() != 1 or _C._get_dispatch_stack_at(0) is not self:
            return function(*args, **kwargs)
        self.__exit__()
        try:
            return function(*args, **kwargs)
        finally:
            self.__enter__()


@never_compiled
def _dispatch(self: DispatchHook, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    return self.handler(operator, args, kwargs or {})


# Defined in the class, it would be wrapped in something that takes a second to import PyTorch's compiler.
DispatchHook.__torch_dispatch__ = _dispatch  # type: ignore[assignment]


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call of an ATen operator overwrites, by its schema."""
    for position, parameter in enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ()):
        if parameter.alias_info and parameter.alias_info.is_write:
            yield from tree_leaves(args[position] if position < len(args) else kwargs.get(parameter.name, ()))


class ThreadState(NamedTuple):
    """What changes the meaning of a call on this thread."""

    grad: bool
    inference: bool
    saved_tensor_hooks: Any
    transformed: bool  # by autocast, `torch.func`, forward-mode differentiation, `jit.trace` or a dispatch mode

    @staticmethod
    def now(own_modes: int = 0) -> tuple[bool, bool, Any, bool]:
        """As a plain tuple, which is quicker to make."""
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            _top_saved_tensor_hooks(False),
            torch.is_autocast_enabled("cpu")
            or _C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or _C._is_tracing()
            or _C._len_torch_dispatch_stack() != own_modes,
        )


_top_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks


def dispatch_keys() -> tuple[Any, Any]:
    """Those that this thread turns on and off."""
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


@contextmanager
def restored(state: ThreadState, keys: tuple[Any, Any]) -> Iterator[None]:
    """An earlier state again, on any thread and at any depth of the dispatcher, with no mode or subclass heard."""
    with ExitStack() as stack:
        stack.enter_context(no_function_modes())
        if _C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch.is_inference_mode_enabled() != state.inference:
            stack.enter_context(torch.inference_mode(state.inference))
        stack.enter_context(_C._ForceDispatchKeyGuard(*keys))
        stack.enter_context(no_dispatch_modes())
        stack.enter_context(torch.set_grad_enabled(state.grad))
        while (hooks := _top_saved_tensor_hooks(False)) and hooks != state.saved_tensor_hooks:
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        if state.saved_tensor_hooks and not hooks:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*state.saved_tensor_hooks))
        yield
