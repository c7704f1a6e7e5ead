"""A product in torch's own operators, for wherever no kernel takes it or none is ready yet."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import checks, results
from tritongemm.dispatch.description import (
    OPERANDS,
    PACKED_SCALES,
    SCALES,
    SECOND_PRODUCT,
    WEIGHTS,
    Description,
    paired_columns,
    wide,
)
from tritongemm.formulas import evaluation
from tritongemm.formulas.operators import OPERATORS
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.rewrites import fp8_input
from tritongemm.runtime.call import Call
from tritongemm.spec.operand import SCALE_BLOCK
from tritongemm.weights import packing

# These go to torch's function of the same name, so that all it takes, sparse tensors too, works.
NAMESAKES = "matmul", "mm", "bmm", "addmm", "baddbmm"


def of(product: Description, call: Call) -> list[Tensor]:
    """Return a call's results, computed by torch."""
    if product.quantization:
        call = dequantized(call)
    if product.name not in NAMESAKES:
        values = in_steps(call, _head)
    else:  # torch would write over a or b, if `out` overlaps one.
        values = [_namesake(call, None if call.out is None else torch.empty_like(call.out))]
    return values if call.out is None else [call.out.resize_as_(values[0]).copy_(values[0])]


def transposed(weight: Tensor) -> Tensor:
    """Return a weight, or each of a stack, as K×N. A vector stays as it is."""
    return weight.mT if weight.dim() > 2 else weight.t()


def factors(call: Call) -> tuple[Any, Any]:
    """Return the alpha and beta of a call."""
    if not call.operation.has_factors:
        return 1, 1  # Integers, since torch adds no floats to a product of integers.
    alpha, beta, *imaginary = call.numbers
    if not any(imaginary):
        return alpha, beta
    return complex(alpha, imaginary[0]), complex(beta, imaginary[1])


def dequantized(call: Call) -> Call:
    """Return the same call with dense weights, which hold the values that a kernel multiplies."""
    product = call.operation
    product.results(call.tensors)
    named = product.named(call.tensors)
    scheme, is_transposed, quantizes_input = product.quantization
    a = named["a"]
    for weight, scales in zip(WEIGHTS, PACKED_SCALES, strict=True):
        if weight in named:
            packed = packing.Packed(named[weight], named.pop(scales))
            dense = packing.dequantize(packed, scheme, a.dtype)
            named[weight] = dense.mT if is_transposed else dense
    if quantizes_input:
        named["a"] = fp8_input.in_torch(a).to(a.dtype)
    tensors = tuple(map(named.get, product.names))
    return Call(product._replace(quantization=None), tensors, call.numbers, call.out)


def in_steps(call: Call, multiply: Callable[[Call], Tensor]) -> list[Tensor]:
    """Compute each head by `multiply`, which gets a call with no tail, and the tail in torch."""
    product = call.operation
    named, is_written = product.named(call.tensors), product.formula is not None
    of_head = "offsets", "a_rows", "group_bias", *SCALES
    others = tuple(name for name in of_head if name in product.others)
    # A formula sees the product as a kernel keeps it. In float16 it could overflow before a cap.
    dtypes = (wide(named["a"].dtype),) if is_written else product.dtypes
    head = product._replace(
        others=others, dtypes=dtypes, activation=None, formula=None, saves=False, pairing=None
    )
    numbers = () if is_written else call.numbers

    def multiplied(weight: Tensor, bias: Tensor | None) -> Tensor:
        return multiply(Call(head, (named["a"], weight, bias, *map(named.get, others)), numbers))

    heads = {PRODUCT: multiplied(named["b"], named.get("bias"))}
    if "second_b" in named:
        heads[SECOND_PRODUCT] = multiplied(named["second_b"], None)
    elif product.pairing:
        both = heads[PRODUCT]
        first, second = paired_columns(product.pairing, both.shape[-1])
        heads = {PRODUCT: both[:, first], SECOND_PRODUCT: both[:, second]}
    inputs = {name: x for name, x in named.items() if name not in OPERANDS}
    if is_written:
        values, shape = heads | inputs, heads[PRODUCT].shape
        outputs = evaluation.results(product.written, values, call.numbers, shape, product.dtypes)
    else:
        value = heads[PRODUCT]
        value = OPERATORS[product.activation].in_torch(value) if product.activation else value
        value = value * heads[SECOND_PRODUCT] if "second_b" in named else value
        outputs = [value + named["residual"] if "residual" in named else value]
    return outputs + [x.to(named["a"].dtype) for x in heads.values() if product.saves]


def _namesake(call: Call, out: Tensor | None) -> Tensor:
    """Call torch's function that has the product's name."""
    product, (a, b, bias, *_) = call.operation, call.tensors
    alpha, beta = factors(call)
    if not product.reads_product:
        a, b = a[..., :0], b[..., :0, :]
    function, args = getattr(torch, product.name), [a, b]
    if bias is not None:
        function = partial(function, beta=beta, alpha=alpha)
        args.insert(0, bias if product.reads_bias else bias.new_zeros(()))
    if not product.dtypes:
        return function(*args, out=out)
    # torch has out_dtype only for some functions, on some devices.
    with torch.autocast(a.device.type, enabled=False):
        return function(*(x.to(product.dtypes[0]) for x in args), out=out)


def _head(call: Call) -> Tensor:
    """Return one product with its bias, for a call that has no tail."""
    product, (a, b, bias, *_) = call.operation, call.tensors
    named, (alpha, beta) = product.named(call.tensors), factors(call)
    if product.takes_weights and b.dim() == 2 and not product.dtypes:
        return F.linear(a, b, bias)
    b = transposed(b) if product.takes_weights else b
    if not product.reads_product:
        a, b = a[..., :0], b[..., :0, :]
    if "a_rows" in named:
        a = a.index_select(0, named["a_rows"])
    if "group_bias" in named:
        bias = bias_of_each_row(named["group_bias"], named["offsets"], len(a))
    multiply = partial(_grouped, named["offsets"]) if "offsets" in named else torch.matmul

    if product.dtypes:
        dtype = product.dtypes[0]
        with torch.autocast(a.device.type, enabled=False):
            if product.is_scaled:
                checks.no_derivative(product.name, call.tensors)
                value = torch.matmul(*_scaled(named))
            elif _has_out_dtype(a, b, dtype) and multiply is torch.matmul:
                value = torch.mm(a, b, dtype)
            else:
                value = multiply(a.to(dtype), b.to(dtype))
    else:
        value = multiply(a, b)
    value = value * alpha if product.has_factors else value
    if bias is not None and product.reads_bias:
        value = value.add(bias, alpha=beta)
    return value.to(product.dtypes[0]) if product.dtypes else value


def bias_of_each_row(group_bias: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """Return its group's bias for each row, and zeros for the rows after the last group."""
    positions = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return F.pad(group_bias, (0, 0, 0, 1))[torch.searchsorted(offsets, positions, right=True)]


def _has_out_dtype(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    """Whether torch's tensor cores can give this dtype. That form of `mm` has no derivative."""
    is_widening = a.dtype in checks.HALVES and dtype == torch.float32
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return is_widening and a.is_cuda and a.dim() == b.dim() == 2 and not needs_gradient


def _scaled(named: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return a and b in float32, each times its scales."""
    a, b, scale_a, scale_b = (named[name] for name in ("a", "b", *SCALES))
    if results.has_block_scales(named):
        k, n = b.shape
        scale_a = scale_a.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, :n]
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 0)[:k]
    return a.float() * scale_a, b.float() * scale_b


def _grouped(offsets: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Multiply a group at a time, and give zeros for the rows after the last group.

    torch's own `grouped_mm` refuses many strides, and leaves those rows unwritten.
    """
    if a.dim() == 3:
        return _grouped(offsets, b.mT, a.mT).mT.contiguous()
    size = a.shape[0 if b.dim() == 3 else 1]
    ends = [0, *offsets.clamp(0, size).cummax(0).values.tolist()]
    groups = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    products = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, size - ends[-1]))
