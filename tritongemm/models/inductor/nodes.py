"""What kind of step a node of Inductor's graph is, and what Inductor would do with it.

A **library call** is a product, an attention or anything else that Inductor does not generate.
All other steps are fused into **passes** over memory. A value is **stored** if it is an input or
an output of the graph or of a library call. Other values may never leave the registers.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tritongemm.compat import inductor
from tritongemm.formulas import lowering
from tritongemm.formulas.translation import operator_name, reachable, tensor_arguments, translate

aten = torch.ops.aten
# These keep the order of the elements.
RESHAPES = (
    *(aten.reshape.default, aten.view.default, inductor.UNSAFE_VIEW),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
REDUCTIONS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default),
)
CAST = torch.ops.prims.convert_element_type.default
# torch does not tag these as elementwise.
_UNTAGGED = CAST, aten.full.default, aten.scalar_tensor.default, aten.expand.default
# A cast to any other dtype rounds or wraps, in Inductor's passes too.
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bool


def value(node: Any) -> Any:
    """Return a node's fake tensor, or whatever else it stands for."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Node) -> bool:
    """Say whether it is a tensor whose sizes are known before the graph runs."""
    x = value(node)
    if not (isinstance(x, Tensor) and x.layout == torch.strided):
        return False
    return None not in map(inductor.example, (*x.shape, *x.stride(), x.storage_offset()))


def elements(node: Node) -> int:
    """Count a value's elements in the call that is being compiled. Broadcast ones count once."""
    if not is_tensor(node):
        return 0
    dims = zip(value(node).shape, value(node).stride(), strict=True)
    return math.prod(inductor.example(size) for size, stride in dims if inductor.example(stride))


def nbytes(node: Node) -> int:
    return elements(node) * value(node).element_size() if is_tensor(node) else 0


def is_contiguous(x: Tensor) -> bool:
    """Say whether a tensor is contiguous. Unlike its own method, this guards no dynamic size."""
    expected: Any = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not (inductor.are_equal(size, 1) or inductor.are_equal(stride, expected)):
            return False
        expected = expected * size
    return True


def is_whole(node: Node, shape: Any) -> bool:
    """Say whether a value is contiguous, with a shape's columns and as many rows in any shape."""
    x = value(node)
    if not (is_tensor(node) and x.dim() >= 2 and is_contiguous(x)):
        return False
    return inductor.are_equal((x.shape[-1], x.numel()), (shape[-1], math.prod(shape)))


def is_reshape(node: Node) -> bool:
    """Say whether it is a view that keeps every element, in the same order."""
    if node.target not in (aten.expand.default, aten.permute.default):
        return node.target in RESHAPES
    x, y = value(source(node)), value(node)
    return inductor.are_equal((*x.shape, *x.stride()), (*y.shape, *y.stride()))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:  # Of a split.
        return is_view(source(node))
    return node.target in RESHAPES or (inductor.is_operator(node.target) and node.target.is_view)  # type: ignore[union-attr]


def source(node: Node) -> Node:
    """Return the first argument, such as the tensor that a view is of."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def base(node: Node) -> Node:
    """Return the node that has a view's memory."""
    while is_view(node):
        node = source(node)
    return node


def is_in_a_pass(node: Node) -> bool:
    """Say whether Inductor would compute the node in a kernel that it generates."""
    if node.target is operator.getitem:
        return is_in_a_pass(source(node))
    return node.op == "call_function" and inductor.generates_code_for(node.target)


def readers(node: Node) -> Iterator[Node]:
    """Yield the nodes that read a value, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        elif user.target is not aten.sym_size.int:
            yield user


def is_stored(node: Node, apart_from: Node | None = None) -> bool:
    """Say whether Inductor would store a value, even if the reader `apart_from` were gone."""
    node = base(node)
    others = (x for x in readers(node) if x is not apart_from)
    return not is_in_a_pass(node) or any(
        not is_in_a_pass(x) or inductor.mutates(x.target) for x in others
    )


def names(steps: list[Node]) -> str:
    """List the kinds of these steps, for `stats()`."""
    found = dict.fromkeys(operator_name(x.target) for x in steps if not is_reshape(x))
    return ", ".join(found).replace("convert_element_type", "cast")


def is_elementwise(node: Node) -> bool:
    """Say whether it is a step that a formula can have."""
    tags = node.target.tags if inductor.is_operator(node.target) else ()  # type: ignore[union-attr]
    is_pointwise = torch.Tag.pointwise in tags or node.target in _UNTAGGED
    if not is_pointwise or inductor.mutates(node.target):
        return False
    operands = tensor_arguments(node)
    if not all(map(is_tensor, (node, *operands))) or value(node).dtype not in _DTYPES:
        return False
    if any(value(x).device != value(node).device for x in operands):  # A number, on the CPU.
        return False
    try:
        translate({x: x.name for x in operands}, [node])
    except (lowering.CannotFuseError, TypeError):  # The second is for an argument that it lacks.
        return False
    return True


def are_same(x: Any, y: Any) -> bool:
    """Say whether two arguments have one value. A graph for inference repeats its views."""
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        return len(x) == len(y) and all(map(are_same, x, y))
    if x is y or not (isinstance(x, Node) and isinstance(y, Node)):
        return x == y
    is_repeatable = x.target in RESHAPES or x.target in _UNTAGGED
    return (
        is_repeatable and (x.target, x.kwargs) == (y.target, y.kwargs) and are_same(x.args, y.args)
    )


def _ancestors_after(node: Node, place: Node) -> Iterator[Node]:
    """Yield the node and all that it is computed from, as far as they do not precede `place`."""
    return reachable([node], lambda x: x.all_input_nodes, lambda x: not x < place)


def can_move_before(node: Node, place: Node) -> bool:
    """Say whether a value is there before `place`, or is simple steps away from ones that are."""
    return all(
        x.op == "placeholder" or x.target is aten.sym_size.int or is_view(x) or is_elementwise(x)
        for x in _ancestors_after(node, place)
    )


def move_before(node: Node, place: Node) -> None:
    for x in sorted(_ancestors_after(node, place)):
        place.prepend(x)


def add(graph: Graph, target: Any, args: tuple[Any, ...], result: Any) -> Node:
    """Add a call at the graph's point of insertion. `result` is its value on fake tensors."""
    node = graph.call_function(target, args)
    node.meta["val"] = result
    return node


def erase_unused(replaced: Iterable[Node]) -> None:
    """Erase those of these nodes that nothing outside them reads."""
    for node in sorted(replaced, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def is_library_call(node: Node) -> bool:
    is_step = node.op == "call_function" and node.target is not operator.getitem
    has_tensors = isinstance(value(node), Tensor | tuple | list)
    return is_step and has_tensors and not (is_in_a_pass(node) or is_view(node))


def next_library_call(node: Node) -> Node:
    """Return the first library call after this node, or else the graph's output."""
    node = node.next
    while node.op != "output" and not is_library_call(node):
        node = node.next
    return node


def mutates_between(first: Node, last: Node) -> bool:
    """Say whether a node after `first`, up to and including `last`, changes a tensor in place."""
    while first is not last:
        if inductor.mutates((first := first.next).target):
            return True
    return False
