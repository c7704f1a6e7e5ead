"""The parts of torch's dispatcher and CUDA runtime that have no public or no cheap form."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._appdirs import user_cache_dir
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

F = TypeVar("F", bound=Callable[..., Any])

# An autograd function that acts at one level of torch.func's transforms, as a built-in operator's
# derivative does. An ordinary one cannot be applied from inside the dispatcher.
OperatorFunction: Any = torch.autograd.function._SingleLevelFunction

is_batched_gradient = _C._functorch.is_legacy_batchedtensor  # Of `is_grads_batched`.
is_deterministic = _C._get_deterministic_algorithms
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_thread = threading.local()


def is_plain(a: Any, b: Any, optional: tuple[Any, ...] = ()) -> bool:
    """Whether the dispatcher would do nothing with these arguments but call our kernel."""
    if (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or (_C._is_torch_function_mode_enabled() and not _only_a_default_device())
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or a is None
        or b is None
    ):
        return False
    grad = torch.is_grad_enabled()
    for x in (a, b) + optional:  # noqa: RUF005 (Unpacking is slower.)
        if x is not None and (
            type(x) not in _PLAIN_TYPES
            or (grad and x.requires_grad)
            or x.is_neg()
            or x._is_zerotensor()
        ):
            return False
    return not a.is_meta


def _only_a_default_device() -> bool:
    """`torch.set_default_device` is a function mode too."""
    modes = torch.overrides._get_current_function_mode_stack()
    return all(isinstance(mode, DeviceContext) for mode in modes)


def is_tracked(x: Tensor) -> bool:
    """Whether reverse or forward mode wants derivatives with respect to x."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    # A graph that is being compiled enters forward mode without telling `forward_ad`.
    possible = forward_ad._current_level >= 0 or torch._guards.TracingContext.try_get() is not None
    return possible and forward_ad.unpack_dual(x, level=0).tangent is not None


def autograd_kernel(op: Any, derivative: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel for `op`'s Autograd key. `derivative` gets the op below it, then its arguments."""

    def kernel(keys: Any, *args: Any) -> Any:
        grad, forward_grad = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

        def below(*args: Any) -> Any:
            # `apply` turns both modes off, but the outer levels of torch.func still need them.
            with (
                torch.set_grad_enabled(grad),
                forward_ad._set_fwd_grad_enabled(forward_grad),
                _C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keys & _C._after_autograd_keyset, *args)

        with enable_single_level_autograd_function():
            return derivative(below, *args)

    return kernel


@contextmanager
def primals(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """For a `jvp` rule: its saved tensors, with the outer levels of forward mode still on.

    torch turns them off there, and a jvp of a jvp would be zero.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x, level=0).primal for x in tensors]


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def user_cache(name: str) -> Path:
    return Path(user_cache_dir(name))


def has_kernel(op: str, backend: str) -> bool:
    return _C._dispatch_has_kernel(op) and _C._dispatch_has_kernel_for_dispatch_key(op, backend)


def key_sharding_by_every_argument(op: Any) -> None:
    """DTensor caches a rule's answer by the tensors alone, up to an operator's first integer."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op].static_argnum = 2


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def current_stream(index: int) -> int | None:
    """The stream to launch on, or None if GPU `index` is not the current one."""
    if _C._cuda_getDevice() != index:
        return None
    if not hasattr(_thread, "has_context"):
        # Encoding a TMA descriptor needs a context, and a thread gets one from its first call
        # to the CUDA runtime. This call is harmless, even during a capture.
        torch.cuda.is_current_stream_capturing()
        _thread.has_context = True
    return _C._cuda_getCurrentRawStream(index)


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty` for when `device` is current. On a GPU it skips the dispatcher's 2 µs."""
    if device.type != "cuda":
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = torch.empty(shape, device="meta").stride()
    guards: Any = _C._dynamo.guards
    return partial(guards._empty_strided_cuda, shape, strides, dtype)


def shared_bytes(gpu: Any) -> int:
    return gpu.shared_memory_per_block_optin


def time_behind_stall(run: Callable[[], Any], stall: float) -> Callable[[], float]:
    """Queue a timing of `run`, and return the function that waits for its seconds.

    The stream is first kept busy for about `stall` seconds, so the GPU never waits for the host.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(stall * 2e9))
    start.record()
    run()
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return read


def alias(x: Tensor) -> Tensor:
    """Another tensor for x's data, which can be given a history of its own.

    Autograd does not know it for a view. Unlike `detach`, it keeps x's derivatives at the outer
    levels of torch.func.
    """
    return torch.ops.aten._unsafe_view(x, x.shape)
