"""Taking a product a chunk at a time along one of its dimensions, which bounds its memory."""

import math
from collections.abc import Iterable

from torch import Tensor

from tritongemm.dispatch import operators, results
from tritongemm.dispatch.description import PACKED_SCALES, WEIGHTS
from tritongemm.runtime.call import Call, Run
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.sizes import VECTOR_BYTES, ceil_div, round_up

TILE = 256  # This is the widest usual tile. Chunks end at its multiples, so as to waste no tiles.
MAX_QUANTIZED_INPUT_BYTES = 120_000_000  # A call's other workspaces get the rest of its 128 MB.


def shape_of(call: Call) -> tuple[int, ...]:
    """Return the shape of the whole product."""
    product = call.operation
    return results.shape(product, results.dense_stand_ins(product, product.named(call.tensors)))


def longest(shape: tuple[int, ...], without: Iterable[int] = ()) -> int:
    """Return the dimension that can be cut into the most chunks, counted from the end."""
    dims = [dim for dim in range(-len(shape), 0) if dim not in without]
    return max(dims, key=lambda dim: shape[dim] / (TILE if dim >= ROWS else 1))


def spans(shape: tuple[int, ...], dim: int, max_elements: float) -> list[slice]:
    """Divide a dimension into as few and as equal spans as keep each chunk within the limit."""
    size = shape[dim]
    if math.prod(shape) <= max_elements:
        return [slice(0, size)]
    most = max(int(max_elements * size / math.prod(shape)), 1)
    multiple = TILE if dim >= ROWS and most >= TILE else 1
    count = ceil_div(size, most // multiple * multiple)
    step = round_up(ceil_div(size, count), multiple)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def with_ragged_end_apart(columns: list[slice]) -> list[slice]:
    """Give a ragged last tile a span of its own, so that the other spans keep aligned rows."""
    *rest, last = columns
    cut = last.stop // TILE * TILE
    if last.stop % VECTOR_BYTES == 0 or cut <= last.start:
        return columns
    return [*rest, slice(last.start, cut), slice(cut, last.stop)]


def dim_of(call: Call, name: str, x: Tensor, dim: int) -> int | None:
    """Return the dimension of a call's tensor that runs along `dim` of the product, if one does."""
    is_weight = name in (*WEIGHTS, *PACKED_SCALES, "group_bias")
    if name == "offsets" or (name, dim) == ("a", COLUMNS) or (is_weight and dim == ROWS):
        return None
    if is_weight and dim == COLUMNS and call.operation.takes_weights:
        dim = ROWS
    return dim if x.dim() >= -dim and x.shape[dim] != 1 else None


def narrowed(x: Tensor, dim: int | None, span: slice) -> Tensor:
    """Return a span of x along a dimension, or all of x if the dimension is None."""
    if dim is None or span == slice(0, x.shape[dim]):
        return x
    return x.narrow(dim, span.start, span.stop - span.start)


def chunk(call: Call, dim: int, span: slice) -> Call:
    """Return the call that computes a span of the product.

    With a quantised weight, `dim` cannot be the columns, since those are packed together.
    """

    def part(name: str, x: Tensor | None) -> Tensor | None:
        if name == "offsets" and x is not None:  # The kernels clamp them to the chunk.
            return x - span.start
        return x if x is None else narrowed(x, dim_of(call, name, x, dim), span)

    return call._replace(tensors=tuple(map(part, call.operation.names, call.tensors)))


def with_bounded_input(call: Call, run: Run) -> list[Tensor]:
    """Run a product that quantises its input, in chunks if the copy would be too large."""
    a = call.tensors[0]
    if a.numel() <= MAX_QUANTIZED_INPUT_BYTES or call.operation.reduces:
        return run(call)
    outputs = operators.uninitialised(call)
    shape = outputs[0].shape
    dim = max(range(-len(shape), COLUMNS), key=shape.__getitem__)
    # A chunk's results are held beside its quantised input, until they are copied.
    share = MAX_QUANTIZED_INPUT_BYTES / (a.numel() + sum(x.nbytes for x in outputs))
    for span in spans(shape, dim, max_elements=share * math.prod(shape)):
        parts = run(chunk(call, dim, span))
        for x in outputs:  # Each part is freed before the next chunk's is made.
            narrowed(x, dim, span).copy_(parts.pop(0))
    return outputs
