"""Turns a cut into the call of our operator that runs it, and puts that call into the graph."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.dispatch import derivative, operators, product_operator
from tritongemm.dispatch.description import COMPILED, wide
from tritongemm.dispatch.product import Product, call_of
from tritongemm.formulas import reductions
from tritongemm.formulas.expression import (
    Expression,
    formula,
    kind_of,
    output_expressions,
    substituted,
    tensor,
)
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.formulas.operators import through
from tritongemm.formulas.recognising import shortened
from tritongemm.formulas.translation import operator_name, translate
from tritongemm.models.inductor import heads, nodes, regions
from tritongemm.models.inductor.cuts import Cut
from tritongemm.models.inductor.nodes import aten, value
from tritongemm.runtime.call import Call
from tritongemm.spec.formula import MAX_OUTPUTS, MAX_TENSORS, Formula
from tritongemm.spec.layout import COLUMNS, ROWS


class Reshaped(NamedTuple):
    """One of a launch's tensors: a node, and the shape in which the launch takes it."""

    node: Node
    shape: tuple[Any, ...]


class Launch(NamedTuple):
    """The call that would run a cut."""

    cut: Cut
    product: Product  # Its `others` are not filled in.
    tensors: dict[str, Reshaped]
    results: dict[Node, int]  # For each of the cut's outputs, its position among the operator's.

    def call(self, make: Callable[[Reshaped], Any]) -> Call:
        """Return the call, with what `make` gives for each tensor."""
        return call_of(self.product, {name: make(x) for name, x in self.tensors.items()})

    def fake_call(self) -> Call:
        return self.call(lambda x: _fake_reshape(value(x.node), x.shape))


def of(cut: Cut) -> Launch:
    """Return the launch that runs a cut, or raise CannotFuseError if none can."""
    head = cut.head
    if not cut.members and len(head.calls) == 1:
        tensors = {name: Reshaped(x, value(x).shape) for name, x in head.tensors.items()}
        return Launch(cut, head.product, tensors, dict.fromkeys(head.results, 0))

    read = {name: (x, head.shape) for name, x in head.inputs.items()}
    names = {x: f"x{position}" for position, x in enumerate(cut.inputs)}
    read |= {names[x]: (x, shape) for x, shape in cut.inputs.items()}
    frame = _frame(cut, list(read.values()))
    fused, positions = _formula(cut, names)
    if len(fused.outputs) > MAX_OUTPUTS or len(read) > MAX_TENSORS:
        raise CannotFuseError("more tensors than a kernel takes")

    # Inputs are named by their order in the formula, so that equal epilogues share their tuning.
    renamed = {x: f"x{i}" for i, x in enumerate(x for x in fused.inputs if x in read)}
    kinds = {x: kind_of(value(read[x][0]).dtype) for x in renamed}
    fused = formula(*substituted(fused, **{x: tensor(renamed[x], kinds[x]) for x in renamed}))
    tensors = {name: Reshaped(x, value(x).shape) for name, x in head.operands.items()}
    if heads.has_one_weight(head):
        tensors["a"] = Reshaped(head.tensors["a"], (*frame[:-1], tensors["a"].shape[-1]))
    tensors |= {new: in_frame(*read[old], frame) for old, new in renamed.items()}

    of_operands = value(head.tensors["a"]).dtype
    dtypes = {position: _stored_dtype(x, of_operands) for x, position in positions.items()}
    product = head.product._replace(
        name=COMPILED,
        formula=fused.text,
        dtypes=tuple(dtypes[position] for position in sorted(dtypes)),
        activation=None,
        saves=False,
        sums_like_operands=value(next(iter(head.results))).dtype == of_operands,
    )
    return Launch(cut, product, tensors, positions)


def _stored_dtype(node: Node, of_operands: torch.dtype) -> torch.dtype:
    """Return the dtype that the launch stores an output in. A reduction stays as it was summed."""
    is_float_reduction = node.target in nodes.REDUCTIONS and value(node).is_floating_point()
    return wide(of_operands) if is_float_reduction else value(node).dtype


def _frame(cut: Cut, inputs: list[tuple[Node, Any]]) -> tuple[Any, ...]:
    """Return the shape that the product must take, so that all the inputs broadcast to it."""
    head = cut.head
    fixed = [shape for x, shape in inputs if not regions.fits_any_frame(x, shape)]
    fixed += [] if heads.has_one_weight(head) else [head.shape]
    frame = tuple(fixed[0]) if fixed else (math.prod(head.shape[:-1]), head.shape[-1])
    if not all(inductor.are_equal(frame, tuple(shape)) for shape in fixed):
        raise CannotFuseError("inputs that broadcast over different shapes of the rows")
    ends = [x for x in cut.outputs if x.target in nodes.REDUCTIONS]
    if ends and "second_b" in head.tensors:
        raise CannotFuseError("a reduction of a pair of products")
    if len(frame) > 2 and ROWS in map(regions.reduced_dim, ends):
        raise CannotFuseError("a reduction over a batch")
    return frame


def in_frame(node: Node, shape: Any, frame: tuple[Any, ...]) -> Reshaped:
    """Return an input that broadcasts to `shape` as one that broadcasts to the frame."""
    own = value(node).shape
    if not regions.fits_any_frame(node, shape):
        return Reshaped(node, own)
    return Reshaped(node, (*frame[:-1], own[-1]) if regions.varies_by_row(node) else own[-1:])


def _formula(cut: Cut, names: dict[Node, str]) -> tuple[Formula, dict[Node, int]]:
    """Return the formula, and the position of each of the cut's outputs among its own."""
    # Where a product is stored too, its steps start from the stored value, as Inductor's do.
    # Otherwise a backward pass might compare that value with a maximum that was not rounded.
    leaves: dict[Node, Any] = dict(names)
    for node, x in cut.head.results.items():
        is_rounded = node in cut.outputs and value(node).element_size() == 2
        leaves[node] = through(value(node).dtype, x) if is_rounded else x

    is_16_bit = all(value(x).element_size() == 2 for x in (*cut.head.results, *cut.outputs))

    def of_values(node: Node) -> Expression:
        steps = translate(leaves, [node], is_reshape=nodes.is_reshape)
        return output_expressions(shortened(steps, is_16_bit=is_16_bit))[0]

    wholes = [x for x in cut.outputs if x.target not in nodes.REDUCTIONS]
    outputs, positions = list(map(of_values, wholes)), {x: i for i, x in enumerate(wholes)}
    for node in (x for x in cut.outputs if x not in wholes):
        name, dim = operator_name(node.target), regions.reduced_dim(node)
        x = of_values(nodes.source(node))
        assert dim in (ROWS, COLUMNS)
        if name == "mean":
            count = value(nodes.source(node)).numel() // value(node).numel()
            if not isinstance(count, int):
                raise CannotFuseError("a mean over a dynamic size")
            name, x = "sum", x * (1 / count)
        positions[node] = len(outputs)
        outputs.append(reductions.reduce(name, x, reductions.Extent((dim,), keepdim=True)))
    fused = formula(*outputs)
    if reductions.has_reductions(fused) and reductions.split(fused).fused != fused:
        raise CannotFuseError("one reduction twice")
    return fused, positions


def insert(launch: Launch) -> None:
    """Put the launch in the graph, and take out the nodes that it replaces."""
    cut, place = launch.cut, launch.cut.head.place
    graph = place.graph
    for x in launch.tensors.values():
        nodes.move_before(x.node, place)
    sized = [*(x.node for x in launch.tensors.values()), *graph.find_nodes(op="placeholder")]
    with graph.inserting_before(place):
        call = launch.call(lambda x: reshaped(graph, x.node, x.shape, sized))
        fakes = fake_results(launch.fake_call())
        node = nodes.add(graph, product_operator.product, derivative.arguments_of(call), fakes)
        replacements = {}
        for old, position in launch.results.items():
            fake = fakes[position]
            result = nodes.add(graph, operator.getitem, (node, position), fake)
            if (dtype := value(old).dtype) != fake.dtype:
                cast = inductor.on_fakes(fake, fake.to, dtype)
                result = nodes.add(graph, nodes.CAST, (result, dtype), cast)
            replacements[old] = reshaped(graph, result, value(old).shape, sized)

    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    replaced = {*cut.head.calls, *cut.head.results, *cut.members}
    nodes.erase_unused(replaced.union(*(x.repeated for x in cut.members.values())))


def fake_results(call: Call) -> list[Tensor]:
    """Return the results of a call whose tensors are fake."""
    return inductor.on_fakes(call.tensors[0], operators.uninitialised, call)


def reshaped(graph: fx.Graph, node: Node, shape: Any, sized: list[Node]) -> Node:
    """Add a reshape, if it takes one. A dynamic size is read from one of the `sized` nodes."""
    if inductor.are_equal(tuple(value(node).shape), tuple(shape)):
        return node
    sizes = [_size(graph, size, sized) for size in shape]
    if sizes.count(-1) > 1:
        raise CannotFuseError("a shape whose dynamic sizes no input has")
    return nodes.add(graph, aten.reshape.default, (node, sizes), _fake_reshape(value(node), shape))


def _size(graph: fx.Graph, size: Any, sized: list[Node]) -> Any:
    """Return a size as an argument of `reshape`, which can work out one that is -1."""
    if inductor.is_fixed(size):
        return inductor.example(size)
    for node in sized:
        x = value(node)
        if type(x) is type(size) and inductor.are_equal(x, size):
            return node
        for dim, own in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if inductor.are_equal(own, size):
                return nodes.add(graph, aten.sym_size.int, (node, dim), own)
    return -1


def _fake_reshape(x: Tensor, shape: Any) -> Tensor:
    is_same = inductor.are_equal(tuple(x.shape), tuple(shape))
    return x if is_same else inductor.on_fakes(x, aten.reshape.default, x, list(shape))
