"""The steps of a graph that could be a product's epilogue.

A region's **members** follow from the product, an element at a time, or reduce such a value. They
may read other tensors. Where Inductor would compute one of those on the fly, the epilogue repeats
those steps, and reads what they read. What is left to read are the region's **inputs**.

All members have the product's columns, but their rows may be reshaped. An input that varies along
only some of the rows, such as a factor for each image of a batch, makes sense in just one of those
shapes. The product then takes that shape, which is the region's **frame**.
"""

import heapq
import math
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.formulas.translation import tensor_arguments
from tritongemm.models.inductor import heads, nodes
from tritongemm.models.inductor.heads import Head
from tritongemm.models.inductor.nodes import is_reshape, value
from tritongemm.spec.layout import COLUMNS, ROWS

MAX_MEMBERS = 100  # A formula with more steps runs slowly in any kernel.


@dataclass
class Needs:
    """What a member needs besides other members, each with the shape that it broadcasts to."""

    repeated: dict[Node, Any] = field(default_factory=dict)
    inputs: dict[Node, Any] = field(default_factory=dict)

    def frames(self) -> list[Any]:
        return [shape for x, shape in self.inputs.items() if not fits_any_frame(x, shape)]


def grow(head: Head) -> dict[Node, Needs]:
    """Return every step that could join the product, in the graph's order."""
    members: dict[Node, Needs] = {}
    reached = set(head.results)  # Those from which the region may grow further.
    pending = sorted({user for result in head.results for user in result.users})
    seen, frame = set(pending), None if heads.has_one_weight(head) else head.shape
    while pending and len(members) < MAX_MEMBERS:
        node = heapq.heappop(pending)
        needs = _needs(head, node, reached)
        if needs is None or nodes.mutates_between(head.place, node):
            continue
        frames = needs.frames() + [frame] * (frame is not None)
        if not all(inductor.are_equal(frames[0], other) for other in frames):
            continue
        members[node], frame = needs, next(iter(frames), None)
        if node.target not in nodes.REDUCTIONS:
            reached.add(node)
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
    return members


def _needs(head: Head, node: Node, reached: set[Node]) -> Needs | None:
    """Return what the node would need as a member, or None if it cannot be one."""
    if node.target in nodes.REDUCTIONS:
        return Needs() if nodes.source(node) in reached and reduced_dim(node) else None
    if not nodes.is_whole(node, head.shape):
        return None
    if is_reshape(node):
        return Needs() if nodes.source(node) in reached else None
    if not nodes.is_elementwise(node) or node.target is nodes.aten.expand.default:
        return None
    needs, shape = Needs(), value(node).shape
    others = [x for x in tensor_arguments(node) if x not in reached]
    return needs if all(_supply(head, x, shape, needs, reached) for x in others) else None


def _supply(head: Head, node: Node, shape: Any, needs: Needs, reached: set[Node]) -> bool:
    """Note in `needs` how to get a value that broadcasts to `shape`, and say if it can be had."""
    if node in reached or len(needs.repeated) > MAX_MEMBERS:
        return False
    for known in needs.repeated, needs.inputs:
        if node in known:
            return inductor.are_equal(known[node], shape)
    is_whole = nodes.elements(node) == nodes.elements(next(iter(head.results)))
    is_expanded = node.target is nodes.aten.expand.default
    if is_expanded or not nodes.is_stored(node):
        arguments = tensor_arguments(node)
        # A reshape of a whole value changes only the shape that its own arguments broadcast to.
        if is_reshape(node) and all(nodes.is_whole(x, head.shape) for x in (node, *arguments)):
            needs.repeated[node] = shape
            return _supply(head, arguments[0], value(arguments[0]).shape, needs, reached)
        if nodes.is_elementwise(node):
            needs.repeated[node] = shape
            return all(_supply(head, x, shape, needs, reached) for x in arguments)
        if is_whole and varies_by_row(node):
            return False  # Inductor would have to store it, only for us. Random values end here.
    needs.inputs[node] = shape
    return nodes.is_tensor(node) and nodes.can_move_before(node, head.place)


def varies_by_row(node: Node) -> bool:
    return not inductor.are_equal(math.prod(value(node).shape[:-1]), 1)


def fits_any_frame(node: Node, shape: Any) -> bool:
    """Say whether an input that broadcasts to `shape` has a view for any shape of the rows."""
    x = value(node)
    has_all_rows = inductor.are_equal(math.prod(x.shape[:-1]), math.prod(shape[:-1]))
    return not varies_by_row(node) or (has_all_rows and nodes.is_contiguous(x))


def reduced_dim(node: Node) -> int | None:
    """Return COLUMNS or ROWS for a reduction of the columns or of all the rows, and else None."""
    rank, (_, dims, *_rest) = value(nodes.source(node)).dim(), (*node.args, None)
    # `amax` of a mask would come back as integers.
    if dims is None or node.kwargs or not value(nodes.source(node)).is_floating_point():
        return None
    reduced = {x % rank for x in ([dims] if isinstance(dims, int) else dims)}  # type: ignore[union-attr]
    if reduced == {rank - 1}:
        return COLUMNS
    return ROWS if reduced == set(range(rank - 1)) else None
