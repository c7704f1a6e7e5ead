"""The gradient through a fused activation and gate, in one pass over the saved products."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.compat import compiler
from tritongemm.kernels import activations, overlap, pointers, tiles
from tritongemm.kernels.arithmetic import narrow
from tritongemm.kernels.launch import Launch, View, elementwise
from tritongemm.problem import VECTOR_BYTES, Device, Operand


@triton.jit
def tritongemm_activation_gradient(
    grad: tl.tensor,
    products: tl.tuple,
    results: tl.tuple,
    source_view: View,
    target_view: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NAME: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = results[0].dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    QUICK: tl.constexpr = tl.bfloat16 == DTYPE
    _, row, column = tiles.locate(tl.program_id(0), target_view, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    change = _load(grad, source_view, row, column, ROWS, COLUMNS).to(WIDE)
    gate = _load(products[0], target_view, row, column, ROWS, COLUMNS).to(WIDE)
    if len(products) == 2:
        up = _load(products[1], target_view, row, column, ROWS, COLUMNS).to(WIDE)
        of_up = change * activations.apply(gate, NAME, QUICK)
        pointers.store(results[1], target_view, 0, row, column, narrow(of_up, DTYPE))
        change *= up
    of_gate = activations.times_slope(change, gate, NAME, QUICK)
    pointers.store(results[0], target_view, 0, row, column, narrow(of_gate, DTYPE))


@triton.jit
def _load(
    base: tl.tensor,
    view: View,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    return pointers.load(pointers.open_tile(base, view, 0, row, column, ROWS, COLUMNS), view)


def prepare(
    device: Device, name: str, grad: Operand, each: Operand, count: int
) -> tuple[Launch, tuple[Any, ...]]:
    """The launch for `count` products laid out as `each`, and arguments to compile it for."""
    launch = elementwise(tritongemm_activation_gradient, device, grad, each, NAME=name)
    tensors = (each.empty("meta"),) * count
    return launch, (grad.empty("meta"), tensors, tensors)


@functools.lru_cache(256)
def _loaded(*description: Any) -> Launch:
    launch, args = prepare(*description)
    with compiler.compiling():
        launch.load(args)
    return launch


def run(
    device: Device, stream: int, name: str, grad: Tensor, products: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The gradient of each product. They are not empty, and `grad` may have any strides."""
    grad = grad.reshape(-1, grad.shape[-1])
    products = tuple(x.contiguous() for x in products)  # Saved-tensor hooks may return any.
    results = tuple(torch.empty_like(x) for x in products)

    def layout(strides: tuple[int, ...], *tensors: Tensor) -> Operand:
        aligned = all(x.data_ptr() % VECTOR_BYTES == 0 for x in tensors)
        return Operand(tensors[0].dtype, tuple(grad.shape), strides, aligned)

    layouts = layout(grad.stride(), grad), layout((grad.shape[1], 1), *products)
    _loaded(device, name, *layouts, len(products))(stream, (grad, products, results))
    return results
