"""Translates the gate of one of transformers' modules of experts into a formula.

The gate is the module's own code, and may read any state. So, as for an `@epilogue`, each call runs
it again on stand-ins, and compares its torch calls with those of the trace.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tritongemm.compat import dynamo, inlining, modules
from tritongemm.compat import experts as interface
from tritongemm.dispatch.description import HALVES, INTERLEAVED, SECOND_PRODUCT
from tritongemm.formulas import expression, tracing
from tritongemm.formulas.reductions import has_reductions
from tritongemm.formulas.tracing.recording import Recording
from tritongemm.formulas.tracing.stand_ins import Signature, TensorArgument
from tritongemm.mixture.layer import Gate, Layer

_Trace = tuple[Gate, Recording]
# For each module, by dtype and grad mode. None stands for a gate that is no formula.
_traces: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Trace | None]] = (
    weakref.WeakKeyDictionary()
)


class Heads:
    """Stands in for the first product. It can only be taken apart, in the way that is declared."""

    def __init__(self, first: Tensor, second: Tensor, pairing: str) -> None:
        self.first, self.second, self.pairing = first, second, pairing

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, Tensor]:
        if (self.pairing, chunks) != (HALVES, 2) or dim not in (1, -1):
            raise TypeError("the gate does not take two halves")
        return self.first, self.second

    def __getitem__(self, key: Any) -> Tensor:
        rows, columns = key
        is_every_other = (
            columns.step == 2 and columns.stop is None and columns.start in (None, 0, 1)
        )
        if self.pairing != INTERLEAVED or rows is not Ellipsis or not is_every_other:
            raise TypeError("the gate does not take every other column")
        return self.second if columns.start else self.first


def of(module: Any, layer: Layer) -> Gate | None:
    """Return what the module's gate does now, or None if it has to run in torch."""
    children = _modules_inside(module)
    if any([modules.has_hooks(x) for x in children]):  # A hook must see the real tensors.
        return None
    pairing = (HALVES if module.is_concatenated else INTERLEAVED) if module.has_gate else None
    dtype, device = layer.input.dtype, layer.input.device
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)

    def function(first: Tensor, second: Tensor) -> Any:
        return interface.activation(module)(Heads(first, second, pairing) if pairing else first)

    if torch.compiler.is_dynamo_compiling():
        if any([[*x.parameters(), *x.buffers()] for x in children]):
            return None  # No formula reads them, and Dynamo would fail to mix them with stand-ins.
        # Dynamo answers a question about a size by itself, so the stand-ins need the true sizes.
        shape = layer.top_k_index.numel(), layer.down_weight.shape[1 if layer.is_transposed else 2]
        second = torch.empty(shape, dtype=dtype, device="meta")
        try:  # This ties the graph to all that the gate reads.
            inlining.inline(function, shape, dtype, (second,), {}, needs_sizes=True)
        except (AttributeError, TypeError, ValueError):  # It asks more of `Heads` than that has.
            return None
        fields = _as_inlined(device, dtype, pairing)
        return Gate(*fields) if fields else None

    traces, key = _traces.setdefault(module, {}), (dtype, device, pairing, torch.is_grad_enabled())
    trace = traces.get(key)
    if key not in traces or (trace and not _is_repeated(trace, function)):
        trace = traces[key] = _trace(function, device, dtype, pairing)
    return trace[0] if trace else None


def _modules_inside(module: nn.Module) -> list[nn.Module]:
    """List the modules below this one, at any depth."""
    children = [x for x in modules.children(module).values() if x is not None]
    return children + [x for child in children for x in _modules_inside(child)]


def _is_repeated(trace: _Trace, function: Callable[..., Any]) -> bool:
    """Whether the gate still makes the torch calls that it made when it was traced."""
    return trace[1].is_repeated_by(lambda stand_ins: function(*stand_ins), {})


@dynamo.run_while_tracing
def _as_inlined(device: torch.device, dtype: torch.dtype, pairing: str | None) -> tuple[Any, ...]:
    """Return the fields of the gate that Dynamo has just inlined, or () if it is no formula."""
    inlined = inlining.last_inlined()
    trace = _trace(lambda *heads: inlined(*heads)[0], device, dtype, pairing)
    return tuple(trace[0]) if trace else ()


def _trace(
    function: Callable[..., Any], device: torch.device, dtype: torch.dtype, pairing: str | None
) -> _Trace | None:
    """Trace a function of the two heads. Return None unless it is one elementwise formula."""
    signature = Signature(device, (TensorArgument(dtype, rank=2),) * 2, keywords=())
    try:
        traced = tracing.trace(function, signature, lift_constants=True)
    except Exception:  # If the fault is the gate's own, running it in torch will show that.
        return None
    if traced.container or traced.dtypes != (dtype,) or has_reductions(traced.formula):
        return None
    names = {tracing.input_name(0): expression.tensor(SECOND_PRODUCT)}
    formula = expression.formula(*expression.substituted(traced.formula, **names))
    return Gate(formula.text, tuple(map(float, traced.lifted)), pairing), traced.recording
