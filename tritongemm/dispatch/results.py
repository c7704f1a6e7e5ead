"""The shapes and dtypes of a product's results, or the error that says why there are none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import checks
from tritongemm.dispatch.checks import FLOATS, FP8, HALVES, SCALED_DTYPES
from tritongemm.dispatch.description import (
    OPERANDS,
    PACKED_SCALES,
    PAIRINGS,
    SCALES,
    WEIGHTS,
    Description,
)
from tritongemm.formulas import reductions
from tritongemm.runtime import devices
from tritongemm.runtime.call import NoKernelError, Result
from tritongemm.spec.formula import Formula
from tritongemm.spec.operand import SCALE_BLOCK
from tritongemm.spec.sizes import ceil_div

# The ranks of a and b, for the functions that fix them. Only `override()` has the last three.
RANKS = {
    "mm": (2, 2),
    "addmm": (2, 2),
    "bmm": (3, 3),
    "baddbmm": (3, 3),
    "mv": (2, 1),
    "addmv": (2, 1),
    "dot": (1, 1),
}
_LAYERS = "linear", "gated_linear", "product"  # Under autograd, every call is named "product".
OFFSET_DTYPES = torch.int32, torch.int64
MAX_GROUPS = 4096  # Each block holds the groups' ends in registers.
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FORMULA_DTYPES = *FLOATS, *FP8, *_INTEGERS


def of(product: Description, tensors: Sequence[Any]) -> list[Result]:
    """Check a call, and return its results. No tensor's data is read."""
    check_options(product)
    checks.tensors(product.name, *tensors)
    named = dense_stand_ins(product, product.named(tensors))
    whole = shape(product, named)
    for name, x in named.items():
        if name not in OPERANDS and not product.wanted:
            _check_broadcast(product, name, x, whole)
    dtypes = _dtypes(product, named)
    if product.rounds_to_fp8:
        _check_fp8_layer(product, named)

    if product.wanted:
        return [Result(tuple(named[x].shape), named[x].dtype) for x in product.wanted]
    shapes = [whole] * len(dtypes)
    if product.reduces or isinstance(product.formula, Formula):
        shapes = reductions.output_shapes(product.written, whole)
    heads = [Result(whole, named["a"].dtype) for x in WEIGHTS if product.saves and x in named]
    return [Result(*pair) for pair in zip(shapes, dtypes, strict=True)] + heads


def check_options(product: Description) -> None:
    """Check the arguments that are not tensors."""
    if not product.is_scaled:
        checks.precision(product.name, product.precision, takes_fp8=product.name in _LAYERS)
    checks.activation(product.name, product.activation, optional=product.name != "gated_linear")
    for dtype in product.dtypes:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{product.name}: out_dtype must be a torch.dtype, not {dtype!r}")


def dense_stand_ins(product: Description, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors, with each quantised weight's words replaced by a tensor of its shape."""
    if not (quantization := product.quantization):
        return named
    a, dense = named["a"], dict(named)
    if quantization.quantizes_input and (reason := devices.why_no_fp8(a.device)):
        raise RuntimeError(f'{product.name}: the weight has activations="fp8", but {reason}')
    for weight, scales in zip(WEIGHTS, PACKED_SCALES, strict=True):
        if weight in named:
            *experts, _, rows = dense.pop(scales).shape
            stand_in = a.new_empty(()).expand(*experts, rows, quantization.scheme.columns)
            dense[weight] = stand_in.mT if quantization.transposed else stand_in
    return dense


def shape(product: Description, named: dict[str, Tensor]) -> tuple[int, ...]:
    """Return the shape of a @ b, for weights that are dense or have stand-ins."""
    name, a, b = product.name, named["a"], named["b"]
    for weight in b, named.get("second_b", b):
        if product.takes_weights and weight.dim() > 2 and not product.is_step_of_experts:
            raise RuntimeError(f"{name}: weight must be 1-D or 2-D, not {tuple(weight.shape)}")
    b_shape = (*b.shape[:-2], *b.shape[-2:][::-1]) if product.takes_weights else b.shape
    shapes = checks.Shapes(name, a.shape, b_shape, product.takes_weights)
    if "offsets" in product.others:
        whole = _grouped_shape(shapes, named.get("offsets"))
    else:
        whole = shapes.product((2, 2) if product.is_scaled else RANKS.get(name))
    if "second_b" in named and (named["second_b"].shape != b.shape or b.dim() != 2):
        weights = f"{tuple(b.shape)} and {tuple(named['second_b'].shape)}"
        raise RuntimeError(f"{name}: the weights must be 2-D and of one shape, not {weights}")
    return _experts_shape(product, named, shapes) if product.is_step_of_experts else whole


def _experts_shape(
    product: Description, named: dict[str, Tensor], shapes: checks.Shapes
) -> tuple[int, ...]:
    """Return the shape of each head, where rows of a are gathered or columns of b are paired."""
    is_plain = not (product.reduces or product.saves or product.has_factors or product.is_scaled)
    if "bias" in named or not (
        "offsets" in named and (len(shapes.a), len(shapes.b)) == (2, 3) and is_plain
    ):
        raise shapes.mismatch("a step of experts must be a plain product of groups of rows")
    (rows, _), (groups, _, width) = shapes.a, shapes.b
    if (index := named.get("a_rows")) is not None:
        if index.dim() != 1 or index.dtype not in OFFSET_DTYPES:
            raise shapes.mismatch(f"its rows are {index.dtype} of shape {tuple(index.shape)}")
        rows = index.shape[0]
    bias = named.get("group_bias")
    if bias is not None and (bias.shape != (groups, width) or bias.dtype not in FLOATS):
        raise shapes.mismatch(f"its bias is {bias.dtype} of shape {tuple(bias.shape)}")
    if product.pairing is None:
        return rows, width
    if product.pairing not in PAIRINGS or product.formula is None or width % 2:
        raise shapes.mismatch(f"its columns cannot be paired as {product.pairing!r}")
    return rows, width // 2


def _grouped_shape(shapes: checks.Shapes, offsets: Tensor | None) -> tuple[int, ...]:
    """Check the operands and offsets of a grouped product, and return its shape."""
    a, b, matrix = shapes.a, shapes.b, shapes.matrix()
    if len(a) not in (2, 3) or len(b) not in (2, 3):
        raise shapes.mismatch("each must be 2-D or 3-D")
    if (offsets is None) != (len(a) == len(b) == 3):
        raise shapes.mismatch("offs must be given if one of them is 2-D, and only then")
    if offsets is None:
        return shapes.product(ranks=(3, 3))
    if offsets.dim() != 1 or not 1 <= offsets.shape[0] <= MAX_GROUPS:
        raise shapes.mismatch(f"offs must list 1 to {MAX_GROUPS} ends, not {tuple(offsets.shape)}")
    for x in a, b:
        if len(x) == 3 and x[0] != offsets.shape[0]:
            raise shapes.mismatch(f"offs has {offsets.shape[0]} groups, not {x[0]}")
    if offsets.dtype not in OFFSET_DTYPES:
        raise RuntimeError(f"{shapes.name}: offs must be int32 or int64, not {offsets.dtype}")
    return (offsets.shape[0], *matrix) if len(a) == len(b) else matrix


def _check_broadcast(product: Description, name: str, x: Tensor, whole: tuple[int, ...]) -> None:
    if checks.broadcasts(x, whole) or (name == "bias" and not product.reads_bias):
        return
    cause = f"an argument of shape {tuple(x.shape)} does not broadcast to the product's, {whole}"
    if name in ("bias", "residual"):
        cause = f"cannot add {tuple(x.shape)} to a product of shape {whole}"
    raise RuntimeError(f"{product.name}: {cause}")


def _dtypes(product: Description, named: dict[str, Tensor]) -> tuple[torch.dtype, ...]:
    """Check the tensors' dtypes, and return those of the results."""
    name, a = product.name, named["a"]
    if product.is_scaled:
        _check_scaled(product, named)
    else:
        checks.same_dtype(name, a, named["b"])
        checks.same_dtype(name, a, named.get("second_b", a))
    if product.formula is not None:
        _check_formula(product, named)
    if product.formula is not None or product.is_scaled:
        return product.dtypes

    dtype = product.dtypes[0] if product.dtypes else a.dtype
    bias, residual = named.get("bias"), named.get("residual")
    if (a.dtype, dtype) == (torch.int8, torch.int32):
        if bias is not None:
            raise RuntimeError(f"{name}: a product of int8 takes no addend; use scaled_mm")
        return (dtype,)
    if dtype != a.dtype and not (a.dtype in HALVES and dtype == torch.float32):
        raise RuntimeError(
            f"{name}: out_dtype must be the operands' dtype, torch.float32 for 16-bit "
            f"operands, or torch.int32 for int8, but it is {dtype} and they are {a.dtype}"
        )
    if bias is not None and bias.dtype not in (a.dtype, dtype):
        raise RuntimeError(f"{name}: cannot add {bias.dtype} to a product of {a.dtype} operands")
    if residual is not None and residual.dtype != a.dtype:
        if not {a.dtype, residual.dtype} <= {*HALVES, torch.float32}:
            raise RuntimeError(f"{name}: cannot add a {residual.dtype} residual to {a.dtype}")
        # As with `+`, a float32 residual stream stays float32 under autocast.
        dtype = torch.float32 if residual.dim() else dtype
    has_tail = product.activation or product.saves or residual is not None or "second_b" in named
    if a.dtype != torch.complex64 or has_tail or "offsets" in product.others:
        checks.is_float(name, a)  # complex64 has kernels only for a plain product.
    return (dtype,)


def _check_formula(product: Description, named: dict[str, Tensor]) -> None:
    """Raise NoKernelError if a formula reads or returns a dtype that the kernels lack."""
    name, a = product.name, named["a"]
    if not product.is_scaled:
        checks.is_float(name, a)
    for dtype in *product.dtypes, *(named[x].dtype for x in named if x not in OPERANDS):
        if dtype not in FORMULA_DTYPES:
            raise NoKernelError(f"{name}: no kernel for {dtype}")
        if dtype in FP8 and (reason := devices.why_no_fp8(a.device)):
            raise NoKernelError(f"{name}: no kernel for {dtype}: {reason}")
    wants_float64 = torch.float64 in product.dtypes and not product.sums_like_operands
    if wants_float64 and a.dtype != torch.float64:
        raise NoKernelError(f"{name}: no kernel for a float64 result of {a.dtype} operands")


def _check_fp8_layer(product: Description, named: dict[str, Tensor]) -> None:
    a, start = named["a"], f'{product.name}: precision="fp8"'
    if product.quantization or any(checks.is_quantized(named.get(x)) for x in WEIGHTS):
        raise ValueError(f'{start} needs dense weights; quantised ones take activations="fp8"')
    if a.dtype not in SCALED_DTYPES:
        raise RuntimeError(f"{start} needs tensors of one of {SCALED_DTYPES}, not {a.dtype}")
    is_layer = product.formula is None and not (product.has_factors or "offsets" in named)
    if not is_layer or named["b"].dim() > 2:
        raise RuntimeError(f"{start} is for a linear layer, whose weight is one matrix")
    if reason := devices.why_no_fp8(a.device):
        raise RuntimeError(f"{start} cannot run: {reason}")


def _check_scaled(product: Description, named: dict[str, Tensor]) -> None:
    """Check the operands, scales and bias of a product of 8-bit operands."""
    name, a, b, bias = product.name, named["a"], named["b"], named.get("bias")
    for scale in SCALES:
        checks.tensor(name, named.get(scale))
    has_block_scales(named)
    if not (a.dtype == b.dtype == torch.int8 or (a.dtype in FP8 and b.dtype in FP8)):
        raise RuntimeError(
            f"{name}: a and b must both be int8, or each be one of {FP8}, "
            f"but they are {a.dtype} and {b.dtype}"
        )
    for dtype in (named[scale].dtype for scale in SCALES):
        if dtype != torch.float32:
            raise RuntimeError(f"{name}: the scales must be torch.float32, not {dtype}")
    if bias is not None and bias.dtype not in SCALED_DTYPES:
        raise RuntimeError(f"{name}: bias must be one of {SCALED_DTYPES}, not {bias.dtype}")
    if product.formula is None and (dtype := product.dtypes[0]) not in SCALED_DTYPES:
        raise RuntimeError(f"{name}: out_dtype must be one of {SCALED_DTYPES}, not {dtype}")
    if a.dtype in FP8 and (reason := devices.why_no_fp8(a.device)):
        raise RuntimeError(f"{name}: {reason}")


def has_block_scales(named: dict[str, Any]) -> bool:
    """Whether the scales are for blocks, and not for whole tensors, rows or columns.

    It takes tensors or their layouts, and raises if the scales' shapes fit neither kind.
    """
    a, b, scale_a, scale_b = (tuple(named[name].shape) for name in ("a", "b", *SCALES))
    (m, k), n, single = a, b[1], ((), (1,), (1, 1))
    if scale_a in ((m, 1), *single) and scale_b in ((1, n), *single):
        return False
    depth, width = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
    if scale_a == (m, depth) and scale_b == (depth, width):
        return True
    raise checks.Shapes("scaled_mm", a, b).mismatch(
        f"scales of shapes {scale_a} and {scale_b} fit no scaling. Each may be one number; or "
        f"{(m, 1)} for rows and {(1, n)} for columns; or together {(m, depth)} and "
        f"{(depth, width)} for blocks",
    )


def never_decreasing(a: Any, b: Any, offsets: Any) -> Any:
    """Return offsets along K with their running maximum taken, and any others as they are.

    The kernels take it themselves for rows and columns, and a gradient must see the same groups.
    Along K that would slow every tile, by a tenth with many small groups.
    """
    are_tensors = all(isinstance(x, Tensor) for x in (a, b, offsets))
    is_along_k = are_tensors and a.dim() == b.dim() == 2 and offsets.dtype in OFFSET_DTYPES
    return offsets.cummax(0).values if is_along_k else offsets
