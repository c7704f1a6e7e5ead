"""Sends a call straight to its kernel, through the dispatcher, or to torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongemm.compat import dispatcher
from tritongemm.dispatch import sharding
from tritongemm.runtime import cache, devices, outputs
from tritongemm.runtime.call import Call, NoKernelError
from tritongemm.runtime.launching import native


class Wrapper(NamedTuple):
    """A subclass of ours that stands for a tensor."""

    run: Callable[[Call], list[Tensor]]  # A call that has one.
    # For torch, if it would otherwise hand the call back to us.
    unwrap: Callable[[Call], Call] = lambda call: call
    # A short way to the C++ runner, for a call whose b is one. None is a miss.
    repeat: Callable[[Call], list[Tensor] | None] = lambda call: None


wrappers: dict[type, Wrapper] = {}


def run(call: Call) -> Tensor:
    """For a public function with one result."""
    if not is_dynamo_compiling() and (results := native.run_public(call)):
        return results[0]
    return _in_python(call)[0]


def run_all(call: Call) -> list[Tensor]:
    return (not is_dynamo_compiling() and native.run_public(call)) or _in_python(call)


def _in_python(call: Call) -> list[Tensor]:
    out, wrapper = call.out, wrappers.get(type(call.tensors[1]))
    if wrapper and out is None and not is_dynamo_compiling() and (results := wrapper.repeat(call)):
        return results
    try:
        if not dispatcher.is_plain(call.tensors if out is None else (*call.tensors, out)):
            return dispatched(call) if out is None else [_into(out, call)]
        results = cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
        for each in wrappers.values():
            call = each.unwrap(call)
        return call.operation.reference(call)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return results


def below_autograd(call: Call) -> list[Tensor]:
    """For an operator's kernel."""
    try:
        return cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
    return [x.contiguous() for x in call.operation.reference(call)]


def dispatched(call: Call) -> list[Tensor]:
    name, types = call.operation.name, [type(x) for x in call.tensors if isinstance(x, Tensor)]
    subclasses = [kind for kind in types if kind not in dispatcher.PLAIN_TYPES]
    for subclass in subclasses:
        if subclass in wrappers:
            return wrappers[subclass].run(call)
        if dispatcher.overrides_torch_functions(subclass):
            raise NoKernelError(f"{name}: no kernel for the tensor subclass {subclass.__name__}")
    sharding.register_if_needed()
    try:
        return call.operation.dispatch(call)
    except Exception as error:
        if not subclasses:
            raise
        # How a subclass says that it does not know one of our operators.
        is_refusal = isinstance(error, NotImplementedError) or "tritongemm." in str(error)
        if not is_refusal:
            raise
        cause = f"{name}: no kernel for the tensor subclass {subclasses[0].__name__} ({error})"
        raise NoKernelError(cause) from None


def _into(out: Tensor, call: Call) -> Tensor:
    """As in torch, out= has neither autograd nor autocast."""
    name = call.operation.name
    (result,) = call.operation.results(call.tensors)
    outputs.check(name, out, result.dtype, call.tensors[0].device)
    tensors = *call.tensors, out
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{name}: functions with out= don't support automatic differentiation, "
            "but an argument requires grad"
        )
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        return outputs.copy(name, dispatched(call._replace(out=None))[0], out)


def check(call: Call, tensors: Sequence[Any]) -> None:
    """For `dispatch`: raise what the call would, with these tensors, before any operator runs."""
    call.operation.results(tensors)
    is_wrapped = any(type(x) in wrappers for x in tensors)  # Then it is asked again, unwrapped.
    if not is_wrapped and (reason := devices.why_unsupported(tensors[0].device)):
        raise NoKernelError(f"{call.operation.name}: no kernel for {reason}")


def on_matrices(
    operator: Callable[..., Sequence[Tensor]], a: Tensor, b: Tensor, *broadcast: Tensor | None
) -> list[Tensor]:
    """The operators take matrices: a vector gains a dimension, and the results lose it again."""
    row, column = a.dim() == 1, b.dim() == 1
    others = list(broadcast)
    if column:
        b = b.unsqueeze(-1)
        others = [x if x is None or x.dim() == 0 else x.unsqueeze(-1) for x in others]
    if row:
        a = a.unsqueeze(0)
        others = [x if x is None or x.dim() < 2 else x.unsqueeze(-2) for x in others]
    results = operator(a, b, *others)
    results = [x.squeeze(-2) if row else x for x in results]
    return [x.squeeze(-1) if column else x for x in results]
