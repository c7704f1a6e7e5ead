"""Running torch's operators on the caller's thread, unseen by whatever is watching that thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import _disable_current_modes

# Inside the first, no torch function mode or subclass is asked. Inside the second they are again.
without_torch_function = torch._C.DisableTorchFunction
with_torch_function = torch._C._EnableTorchFunction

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


def sets_grad_mode(function: Any) -> bool:
    """Whether it is the call that a torch function mode sees of `no_grad` and its relatives."""
    return function is torch._C._set_grad_enabled
