"""The results of a product that reduces: a kernel stores partial results, and passes merge them."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import chunks, operators
from tritongemm.dispatch.description import float_dtype
from tritongemm.dispatch.reducing import merging, top_k
from tritongemm.formulas.expression import Expression, formula, output_expressions
from tritongemm.formulas.partial_reductions import REDUCERS, per_part
from tritongemm.formulas.reductions import TOP_K, Extent
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call, NoKernelError, Run
from tritongemm.spec.formula import FLOAT, Formula, Parts
from tritongemm.spec.layout import COLUMNS, ROWS

# A chunk of the product has at most this many. Its partial results then take about 64 to 256 MB.
MAX_ELEMENTS = 2**31
MAX_ELEMENTS_IN_TORCH = 2**24  # torch holds a few float32 copies of the whole chunk.


def part_width(dtype: torch.dtype) -> int:
    """Return how many rows or columns make a part. Every fast tile holds whole parts."""
    return 128 if dtype.itemsize <= 2 else 64


class Reduction(NamedTuple):
    """How one result is made from the kernel's partial results."""

    name: str
    parts: Parts
    k: int
    argument: Formula  # It gives the values that are reduced.
    partials: list[int]  # Their positions among the kernel's outputs.


class Plan(NamedTuple):
    """The formula that the kernel runs, and where each of the call's results comes from."""

    kernel: Formula  # Its outputs are the whole results, and then all the partial ones.
    dtypes: tuple[torch.dtype, ...]
    whole: dict[int, int]  # For each result that is whole, its position among those outputs.
    reductions: dict[int, Reduction]  # For each other result, its reduction.


@lru_cache(256)
def _plan(original: Formula, dtypes: tuple[torch.dtype, ...], operands: torch.dtype) -> Plan:
    """Replace each of a formula's reductions by the steps that give its partial results."""
    results = output_expressions(original)
    widths = dict.fromkeys((ROWS, COLUMNS), part_width(operands))
    if any(x.operator in TOP_K for x in results):
        widths[COLUMNS] = top_k.PART_WIDTH
    floats = float_dtype(original, operands)

    outputs: dict[Formula, int] = {}  # Reductions of one value share partial results.
    stored: list[Expression] = []
    stored_dtypes = []
    whole, reductions = {}, {}
    for index, (x, dtype) in enumerate(zip(results, dtypes, strict=True)):
        if x.operator not in REDUCERS:
            whole[index] = len(stored)
            stored.append(x)
            stored_dtypes.append(dtype)
            continue
        (argument,), extent = x.arguments, Extent.of(x)
        parts, positions = Parts(extent.dims[0], widths[extent.dims[0]]), []
        for partial in REDUCERS[x.operator].of_values(parts, argument):
            positions.append(outputs.setdefault(formula(partial), len(stored)))
            if positions[-1] == len(stored):
                integers = torch.int32 if partial.operator == "part_first" else torch.int64
                stored.append(per_part(partial, parts))
                stored_dtypes.append(floats if partial.kind == FLOAT else integers)
        reductions[index] = Reduction(x.operator, parts, extent.k, formula(argument), positions)
    return Plan(formula(*stored), tuple(stored_dtypes), whole, reductions)


def compute(call: Call) -> list[Tensor]:
    """Run a call on real tensors, below autograd."""
    call.operation.results(call.tensors)
    try:
        return _in_chunks(call, cache.run, MAX_ELEMENTS)
    except NoKernelError as error:
        error.raise_if_strict()
    return _in_chunks(call, operators.below_autograd, MAX_ELEMENTS_IN_TORCH)


def kernel_call(call: Call) -> Call:
    """Return the call of the kernel, whose results are the whole ones and the partial ones."""
    product = call.operation
    plan = _plan(product.written, product.dtypes, call.tensors[0].dtype)
    return call._replace(operation=product._replace(formula=plan.kernel, dtypes=plan.dtypes))


def _in_chunks(call: Call, run: Run, max_elements: float) -> list[Tensor]:
    """Compute the results a chunk of the product at a time.

    A chunk always holds whole rows, so that a row's bits do not depend on the number of rows.
    """
    product, shape = call.operation, chunks.shape_of(call)
    plan = _plan(product.written, product.dtypes, call.tensors[0].dtype)
    dim = chunks.longest(shape, without=[COLUMNS])
    spans = chunks.spans(shape, dim, math.inf if plan.whole else max_elements)

    # Each chunk gives some of a reduction's lines, or one more part of all of them.
    pieces: dict[int, list[Tensor]] = {index: [] for index in plan.reductions}
    running: dict[int, list[Tensor]] = {}
    for span in spans:
        chunk = chunks.chunk(call, dim, span)
        outputs = run(kernel_call(chunk))
        first_row = span.start if dim == ROWS else 0
        selections: dict[object, top_k.Selection] = {}
        for index, x in plan.reductions.items():
            partials = [outputs[position] for position in x.partials]
            if x.name in TOP_K:
                key = x.partials[0], x.k  # The values and the indices come from one search.
                if key not in selections:
                    search = top_k.Search(x.name.removeprefix("arg"), x.k, x.argument)
                    selections[key] = top_k.select(chunk, search, partials[0])
                found = selections[key]
                pieces[index].append(found.indices if x.name.startswith("arg") else found.values)
                continue
            partials = _merged(x, partials, first_row)
            if x.parts.dim == dim:
                if index in running:  # The earlier rows go first, so that they win ties.
                    both = zip(running[index], partials, strict=True)
                    partials = merging.fully(x.name, [torch.cat(pair) for pair in both])
                running[index], pieces[index] = partials, []
            pieces[index].append(partials[-1][0].unsqueeze(x.parts.dim))

    results = {index: outputs[position] for index, position in plan.whole.items()}
    results |= {index: torch.cat(each, dim) for index, each in pieces.items()}
    return [results[index] for index in range(len(results))]


def _merged(x: Reduction, partials: list[Tensor], first_row: int) -> list[Tensor]:
    """Merge a chunk's partial results into one part, with indices that count from the start."""
    starts = None
    if x.name.startswith("arg"):
        first, width = first_row if x.parts.dim == ROWS else 0, x.parts.width
        end = first + len(partials[0]) * width
        starts = torch.arange(first, end, width, device=partials[0].device)[:, None]
    return merging.fully(x.name, partials, starts)
