"""The one epilogue: from the accumulator to the stored result, rounded once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels import activations, pointers, tma
from tritongemm.kernels.arithmetic import narrow
from tritongemm.kernels.launch import View, view
from tritongemm.kernels.tiles import Tile
from tritongemm.problem import Extras, Operand, Problem


class Form(NamedTuple):
    """What is fixed about an epilogue."""

    out: View
    extras: Extras[View]
    batch: int
    scaled: bool
    activation: str | None
    quick: bool  # The result is bf16, so the activation may be approximate.
    in_blocks: bool
    column_major: bool
    clipped: bool  # A tile's rows stop at the end of its group.


def form(problem: Problem) -> Form:
    def broadcast(operand: Operand) -> View:
        *batch, row, column = operand.strides
        return View(operand.shape, (*batch, row or None, column or None))

    extras, epilogue = problem.extras._replace(offsets=None), problem.epilogue
    tiled = extras.map(view)
    views = extras.map(broadcast)._replace(up=tiled.up, saved=tiled.saved)
    return Form(
        view(problem.out),
        views,
        problem.batch,
        epilogue.scaled,
        epilogue.activation,
        quick=problem.out.dtype == torch.bfloat16,
        in_blocks=problem.precision == "blocks",
        column_major=problem.out.column_major,
        clipped=problem.ragged == "m",
    )


@triton.jit
def _load(base: tl.tensor, view: View, tile: Tile, column: tl.tensor, like: tl.tensor) -> tl.tensor:
    values = pointers.load_broadcast(
        base, view, tile.matrix, tile.row, column, like.shape[0], like.shape[1]
    )
    return values.to(like.dtype)


@triton.jit
def finish(
    acc: tl.tensor,
    up: tl.tensor,
    outs: tl.tuple,
    extras: Extras,
    scalars: tl.tuple,
    form: Form,
    tile: Tile,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`outs` is (out, saved), as pointers or descriptors, and `scalars` is (alpha, beta)."""
    if extras.scale_a is not None and not form.in_blocks:
        acc = acc.to(tl.float32)
        acc *= _load(extras.scale_a, form.extras.scale_a, tile, column, acc)
        acc *= _load(extras.scale_b, form.extras.scale_b, tile, column, acc)
    if form.scaled:
        acc *= tl.full((), scalars[0], acc.dtype)
    if extras.bias is not None:
        bias = _load(extras.bias, form.extras.bias, tile, column, acc)
        acc = tl.fma(bias, tl.full((), scalars[1], acc.dtype), acc) if form.scaled else acc + bias
    _write(acc, up, outs, extras.residual, form, tile, column, WIDTH)


@triton.jit
def halves(values: tl.tensor) -> tl.tuple:
    """The left and the right. Each thread keeps the values that it has."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _write(
    acc: tl.tensor,
    up: tl.tensor,
    outs: tl.tuple,
    residual: tl.tensor,
    form: Form,
    tile: Tile,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if acc.shape[1] > WIDTH:
        # Storing in halves frees the shared memory for another stage.
        for side in tl.static_range(2):
            start = column + side * (acc.shape[1] // 2)
            half_up = None if up is None else halves(up)[side]
            _write(halves(acc)[side], half_up, outs, residual, form, tile, start, WIDTH)
    else:
        if outs[1] is not None:
            _store(outs[1], form.extras.saved, form, tile.matrix, tile, column, acc)
            if up is not None:
                _store(outs[1], form.extras.saved, form, tile.matrix + form.batch, tile, column, up)
        acc = activations.apply(acc, form.activation, form.quick)
        if up is not None:
            acc *= up
        if residual is not None:
            acc += _load(residual, form.extras.residual, tile, column, acc)
        _store(outs[0], form.out, form, tile.matrix, tile, column, acc)


@triton.jit
def _store(
    out: tl.tensor,
    view: View,
    form: Form,
    matrix: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        tma.store(
            out, matrix, tile.row, column, tile.end, narrow(values, out.dtype), form.column_major
        )
    else:
        if form.clipped:
            view = View((view.shape[0], tile.end, view.shape[2]), view.strides)
        pointers.store(out, view, matrix, tile.row, column, narrow(values, out.dtype.element_ty))
