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

F = TypeVar("F", bound=Callable[..., Any])

# An autograd function that acts at one level of torch.func's transforms, as a built-in operator's
# derivative does. An ordinary one cannot be applied from inside the dispatcher.
OperatorFunction: Any = torch.autograd.function._SingleLevelFunction

is_deterministic = _C._get_deterministic_algorithms
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_thread = threading.local()


def is_plain(a: Any, b: Any, *optional: Any) -> bool:
    """Whether the dispatcher would do nothing with these arguments but call our kernel."""
    if (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or a is None
        or b is None
    ):
        return False
    grad = torch.is_grad_enabled()
    for x in (a, b, *optional):
        if x is not None and (
            type(x) not in _PLAIN_TYPES
            or (grad and x.requires_grad)
            or x.is_neg()
            or x._is_zerotensor()
        ):
            return False
    return not a.is_meta


def autograd_kernel(op: Any, function: Any) -> Callable[..., Tensor]:
    """A kernel for `op`'s Autograd key. `function.forward` gets a callable, then op's arguments."""

    def kernel(keys: Any, *args: Any) -> Tensor:
        grad, forward_grad = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

        def below(*args: Any) -> Tensor:
            # `apply` turns both modes off, but the outer levels of torch.func still need them.
            with (
                torch.set_grad_enabled(grad),
                forward_ad._set_fwd_grad_enabled(forward_grad),
                _C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keys & _C._after_autograd_keyset, *args)

        with enable_single_level_autograd_function():
            return function.apply(below, *args)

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


def stall(seconds: float) -> None:
    """Keep the current stream busy for about this long."""
    torch.cuda._sleep(int(seconds * 2e9))
