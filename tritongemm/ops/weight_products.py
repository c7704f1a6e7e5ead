"""From a product with a `QuantizedWeight` in it, ours or torch's, to one of its packed tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, routing
from tritongemm.ops import gemm, strips
from tritongemm.ops.dense import matmul
from tritongemm.ops.grouped import Grouped
from tritongemm.ops.linear import Arguments, Linear, fused, linear, unfused
from tritongemm.ops.quantized import UP, B, Quantized, on_packed
from tritongemm.ops.written import written
from tritongemm.quantized.weight import FUNCTIONS, OPERATORS, QuantizedWeight, dense_of, packed_of
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native

aten = torch.ops.aten


def _run(call: Call) -> list[Tensor]:
    """For a public function."""
    is_plain = dispatcher.is_plain(x for x in call.tensors if not _is_constant(x))
    if is_plain and (results := _on_packed_tensors(call)):
        return results
    return call.operation.dispatch(call)


def _repeat(call: Call) -> list[Tensor] | None:
    """The runner knows only calls that passed the checks below, so this makes few of its own."""
    kind, weights = call.tensors[B]._kind, []
    for x in call.tensors[B : UP + 1 : UP - B]:
        if type(x) is QuantizedWeight:
            if x._kind != kind or x._order is not None or (is_grad_enabled() and x.requires_grad):
                return None
            weights.append(packed_of(x))
    quantizes_input = kind.activations is not None and _sums_along_rows(call)
    return native.run_public(
        on_packed(call, weights, kind.scheme, kind.transposed, quantizes_input)
    )


def _sums_along_rows(call: Call) -> bool:
    """Of the weight, as a forward pass does."""
    return call.tensors[B]._kind.transposed != getattr(call.operation, "takes_weights", False)


def _dequantized(call: Call) -> Call:
    a = call.tensors[0]
    dtype = a.dtype if a.dtype in checks.FLOATS else None
    tensors = [x.dequantize(dtype) if type(x) is QuantizedWeight else x for x in call.tensors]
    return call._replace(tensors=tuple(tensors))


def _is_constant(x: Any) -> bool:
    return type(x) is QuantizedWeight and not x.requires_grad


def _on_packed_tensors(call: Call) -> list[Tensor] | None:
    """None if no one kernel has this product."""
    a, b = call.tensors[:2]
    is_linear = type(call.operation) is Linear
    positions = (B, UP) if is_linear and call.tensors[UP] is not None else (B,)
    if [i for i, x in enumerate(call.tensors) if type(x) is QuantizedWeight] != [*positions]:
        return None
    if not isinstance(a, Tensor) or not a.dim():
        return None
    weights, kind = [call.tensors[position] for position in positions], b._kind
    if len(weights) > 1 and not _are_alike(*weights):
        return None
    if isinstance(call.operation, Grouped) and b._words.dim() != 3:
        return None
    sums_along_rows = _sums_along_rows(call)
    quantizes_input = sums_along_rows and kind.activations is not None
    if a.dtype not in checks.HALVES and not (quantizes_input and a.dtype == torch.float32):
        return None

    packed = [packed_of(x) for x in weights]
    call = on_packed(call, packed, kind.scheme, kind.transposed, quantizes_input)
    if b._order is not None:
        return _in_order(call, b._order, sums_along_rows)
    if quantizes_input and dispatcher.is_eager():
        return strips.run(call, routing.run_all)
    return routing.run_all(call)


def _in_order(call: Call, order: Tensor, sums_along_rows: bool) -> list[Tensor] | None:
    """For a weight whose columns were sorted into their groups."""
    operation, (a, *rest) = call.operation, call.tensors
    assert isinstance(operation, Quantized)
    if sums_along_rows:
        a = a.index_select(-1, order) if a.shape[-1] == len(order) else a  # Or else it is an error.
        return routing.run_all(call._replace(tensors=(a, *rest)))
    if operation.epilogue_inputs(call.tensors):
        return None
    return [torch.empty_like(x).index_copy(-1, order.long(), x) for x in routing.run_all(call)]


def _are_alike(b: QuantizedWeight, up: QuantizedWeight) -> bool:
    """Whether two orders are equal is known only on the device."""
    return b._kind == up._kind and b._order is None and up._order is None


def _gemm(*args: Any) -> Tensor:
    x = gemm.Arguments(*args)
    if x.alpha == 1 and x.beta == 1 and x.out_dtype in (None, x.a.dtype):
        if x.offsets is None:
            call = Call(Linear("matmul", takes_weights=False), (x.a, x.b, x.bias, None, None))
        else:
            call = Call(Grouped("grouped_mm"), (x.a, x.b, x.bias, x.offsets))
        if results := _on_packed_tensors(call):
            return results[0]
    dense = x._replace(a=_dense(x.a), b=_dense(x.b, x.a.dtype), bias=_dense(x.bias))
    return gemm.kernel(routing.run_all, *dense)


def _fused(*args: Any) -> tuple[Tensor, Tensor]:
    x = Arguments(*args)
    operation = Linear("linear", x.activation, takes_weights=False, saves=x.save)
    results = _on_packed_tensors(Call(operation, (x.a, x.b, x.bias, x.up, x.residual)))
    if not results:
        return unfused(*x, multiply=_multiply)
    out, *saved = results
    return out, saved[0] if saved else x.a.new_empty(0, *out.shape)


def _multiply(*tensors: Any, **rest: Any) -> Tensor:
    return _gemm(*gemm.Arguments(*tensors, **rest))


def _written(a: Tensor, b: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return written(_dense(a), _dense(b, a.dtype), list(map(_dense, inputs)), *rest)


def _dense(x: Any, dtype: torch.dtype | None = None) -> Any:
    return dense_of(x, dtype) if isinstance(x, QuantizedWeight) else x


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _multiply(a, b, bias, alpha=alpha, beta=beta)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    return _multiply(a, b, offsets=offs)


routing.wrappers[QuantizedWeight] = routing.Wrapper(run=_run, unwrap=_dequantized, repeat=_repeat)
FUNCTIONS |= {
    F.linear: linear,
    torch.matmul: matmul,
    Tensor.matmul: matmul,
    Tensor.__matmul__: matmul,
}
OPERATORS |= {
    gemm.gemm: _gemm,
    fused: _fused,
    written: _written,
    aten.mm.default: _gemm,
    aten.bmm.default: _gemm,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten._grouped_mm.default: _grouped_mm,
}
