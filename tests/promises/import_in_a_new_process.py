"""A script that fails if importing us changes what torch, Triton or Python do for other code."""

import logging
import os
import signal
import sys
import threading
import warnings
from types import ModuleType

import torch
import triton

# Tables in which a library lists its own operators and functions, under their own names.
REGISTRIES = {
    "torch._library.triton.triton_ops_to_kernels",
    "torch._weights_only_unpickler._marked_safe_globals_set",
    "torch.fx._symbolic_trace._wrapped_fn_threads",
    "torch.fx._symbolic_trace._wrapped_fns_to_patch",
    "torch.jit._builtins._builtin_table",
    "torch.library._defs",
    "torch.library._impls",
    "torch.utils.flop_counter.flop_registry",
    "triton.runtime.jit._triton_jit_function_registry",
}


def contents(value):
    """What tells a later change of the value, one level deep."""
    kind = type(value)
    if kind is ModuleType or value is sys.modules:
        return None  # Any import adds to a package's submodules.
    if issubclass(kind, dict):
        return {(id(key), id(item)) for key, item in value.items()}
    return set(map(id, value)) if issubclass(kind, list | set) else id(value)


def globals_and_class_attributes(modules):
    """This takes in every table of hooks, and every function that could be patched."""
    found = {}
    for module in modules:
        for name, value in vars(module).items():
            found[f"{module.__name__}.{name}"] = contents(value)
            if issubclass(type(value), type):
                for attribute, item in vars(value).items():
                    found[f"{value.__module__}.{value.__name__}.{attribute}"] = contents(item)
    return found


def state(modules, operators):
    return {
        **globals_and_class_attributes(modules),
        **{name: torch._C._dispatch_dump(name) for name in operators},
        "Triton's knobs": repr(
            [vars(x) for x in vars(triton.knobs).values() if hasattr(x, "knobs")]
        ),
        "Triton's launch hooks": list(triton.knobs.runtime.launch_enter_hook.calls),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "flags": (torch.backends.cuda.matmul.fp32_precision, torch.cuda.is_initialized()),
        "random state": torch.get_rng_state().tolist(),
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "import hooks": list(sys.meta_path),
        "log handlers": list(logging.root.handlers),
        "signal handlers": [signal.getsignal(x) for x in signal.valid_signals()],
        "threads": threading.active_count(),
    }


def changes_of_the_import():
    names = [x for x in sys.modules if x.partition(".")[0] in ("torch", "triton")]
    modules = [sys.modules[x] for x in names if type(sys.modules[x]) is ModuleType]
    operators = torch._C._dispatch_get_all_op_names()
    before = state(modules, operators)
    import tritongemm  # noqa: F401

    after = state(modules, operators)
    return {name for name in before | after if before.get(name) != after.get(name)}


def check_compiled_autograd():
    """It builds torch modules under Dynamo's eye, and so runs any hook on their registration."""
    import tritongemm
    from tests.reference import randn

    inputs = x, gate, up = [randn(8, 16, grad=True) for _ in range(3)]
    expected = torch.autograd.grad(
        (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)).sum(), inputs
    )
    tritongemm.nn.Linear(2, 2, activation="relu")  # Nor may making a layer install one.
    loss = tritongemm.gated_linear(x, gate, up).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    changes = changes_of_the_import() - REGISTRIES
    check_compiled_autograd()
    assert not changes, changes
