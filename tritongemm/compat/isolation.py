"""Runs torch's operators on the caller's thread, unseen by whatever is watching that thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

# Inside it, no torch function mode or subclass is asked.
without_torch_function = torch._C.DisableTorchFunction

# What a new thread includes. Transforms and tracers switch themselves on by including more.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Suspend the thread's dispatch modes, `torch.func` transforms and `torch.jit.trace`.

    Grad mode, inference mode and autocast's flags stay as they are.
    """
    jit_state = torch._C._get_tracing_state()
    with _disable_current_modes():
        included = torch._C._dispatch_tls_local_include_set() & _USUAL_KEYS
        excluded = torch._C._dispatch_tls_local_exclude_set()
        excluded = excluded.remove(DispatchKey.Python).remove(DispatchKey.PythonTLSSnapshot)
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            with torch._C._ForceDispatchKeyGuard(included, excluded):
                yield
        finally:
            torch._C._set_tracing_state(jit_state)  # type: ignore[attr-defined]


@contextlib.contextmanager
def for_our_function_modes() -> Iterator[None]:
    """Turn torch function modes on, and take the caller's off the stack.

    Ours would hide calls from them, but `torch.autocast` looks there for `torch.export`'s mode and
    calls it directly. A default device stays, since `torch.get_default_device` reads it there.
    """
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]
    devices = [mode for mode in modes if isinstance(mode, DeviceContext)]
    for mode in devices:
        torch._C._push_on_torch_function_stack(mode)
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for _ in devices:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


def sets_grad_mode(function: Any) -> bool:
    """Say whether a torch function mode is seeing `no_grad`, or one of its relatives."""
    return function is torch._C._set_grad_enabled
