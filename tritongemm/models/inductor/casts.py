"""The casts of fp8 layers in a graph. Equal ones become one, and each takes in its input's steps.

A cast can compute its input as it reads, from whatever that input's elementwise steps read. An
activation, its derivative or the end of a norm is then never stored in 16 bits.
"""

import operator
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.dispatch.fp8 import casts
from tritongemm.formulas.recognising import shortened
from tritongemm.formulas.translation import tensor_arguments, translate
from tritongemm.kernels.fp8.rounding import AS_IT_IS
from tritongemm.models.inductor import launches, nodes, notes, regions
from tritongemm.models.inductor.cuts import MAX_WHOLE_INPUTS
from tritongemm.models.inductor.launches import Reshaped
from tritongemm.models.inductor.nodes import value
from tritongemm.spec.formula import MAX_TENSORS


class Group(NamedTuple):
    """One cast, or two that could be one, with the steps that make their matrices."""

    calls: tuple[Node, ...]
    steps: frozenset[Node]
    inputs: dict[Node, Any]  # What the steps read, each with the shape that it broadcasts to.

    @property
    def wholes(self) -> set[Node]:
        """The inputs that have as many elements as the matrix."""
        return {x for x in self.inputs if nodes.is_whole(x, value(_matrix(self.calls[0])).shape)}

    @property
    def saving(self) -> int:
        """The bytes that no longer move if the cast computes the steps itself."""
        _, _by_rows, by_columns, _ = self.calls[0].args
        reads = 2 if by_columns or len(self.calls) > 1 else 1
        read = sum(map(nodes.nbytes, self.inputs))
        made = sum(nodes.nbytes(_matrix(x)) for x in self.calls)
        # Where other steps share some of these, Inductor's pass reads the same inputs anyway.
        is_whole_pass = all(x.users.keys() <= {*self.steps, *self.calls} for x in self.steps)
        return made * (1 + reads) + read * is_whole_pass - read * reads


def fuse(graph: fx.Graph) -> None:
    """Merge the graph's equal casts, and give each the steps before it if that saves bytes."""
    found = _without_repeats(graph.find_nodes(op="call_function", target=casts.operator))
    if inductor.keeps_every_rounding():
        return
    groups = list(filter(None, map(_group, found)))
    while groups:
        first = groups.pop(0)
        pair = next(filter(None, (_paired(first, other) for other in groups)), None)
        if pair and pair.saving > 0:
            groups = [x for x in groups if x.calls[0] is not pair.calls[1]]
            _replace(pair)
        elif first.saving > 0:
            _replace(first)


def _without_repeats(found: list[Node]) -> list[Node]:
    """Erase each cast that repeats an earlier one, and return those that are left.

    Layers that read one input each cast it, and Inductor merges those casts only in a graph for
    training.
    """
    kept: list[Node] = []
    for node in sorted(found):
        twins = (x for x in reversed(kept) if nodes.are_same(x.args, node.args))
        if (twin := next(twins, None)) and not nodes.mutates_between(twin, node):
            node.replace_all_uses_with(twin)
            node.graph.erase_node(node)
        else:
            kept.append(node)
    return kept


def _matrix(call: Node) -> Node:
    return call.all_input_nodes[0]


def _group(call: Node) -> Group | None:
    """Return the steps that Inductor would compute just for this cast, if it can take them."""
    matrix = _matrix(call)
    if call.args[-1] != AS_IT_IS.text or not nodes.is_tensor(matrix):
        return None
    steps: set[Node] = set()
    inputs: dict[Node, Any] = {}
    whole = value(matrix).shape
    pending = [(matrix, whole)]
    while pending:
        node, shape = pending.pop()
        if node in steps:
            continue
        if not nodes.is_tensor(node):
            return None
        arguments, is_whole = tensor_arguments(node), nodes.is_whole(node, whole)
        is_stored = nodes.is_stored(node, apart_from=call)
        keeps_columns = nodes.is_reshape(node) and nodes.is_whole(arguments[0], whole)
        if is_whole and not is_stored and (keeps_columns or nodes.is_elementwise(node)):
            steps.add(node)
            pending += [(x, value(x if keeps_columns else node).shape) for x in arguments]
        elif (is_stored or not is_whole) and regions.fits_any_frame(node, shape):
            inputs[node] = shape
        else:
            return None
    return _checked(Group((call,), frozenset(steps), inputs))


def _paired(first: Group, second: Group) -> Group | None:
    """Return two casts as one if they read the same tensors, as the gradients of a gate do."""
    one, other = first.calls[0], second.calls[0]
    shapes = tuple(value(_matrix(one)).shape), tuple(value(_matrix(other)).shape)
    is_alike = one.args[1:] == other.args[1:] and inductor.are_equal(*shapes)
    if not (is_alike and first.wholes & second.wholes):
        return None
    return _checked(Group((one, other), first.steps | second.steps, first.inputs | second.inputs))


def _checked(group: Group) -> Group | None:
    """Return the group if one launch, in the place of its first cast, can compute it."""
    fits = 1 <= len(group.wholes) <= MAX_WHOLE_INPUTS and len(group.inputs) <= MAX_TENSORS
    if not (fits and 1 <= len(group.steps) <= regions.MAX_MEMBERS):
        return None
    is_ready = all(x < group.calls[0] for x in group.inputs)
    is_unchanged = not nodes.mutates_between(min(group.steps), group.calls[-1])
    return group if is_ready and is_unchanged else None


def _replace(group: Group) -> None:
    """Put one cast that computes the group's steps in place of its casts."""
    place, matrices = group.calls[0], list(map(_matrix, group.calls))
    graph, frame = place.graph, tuple(value(matrices[0]).shape)
    named = {f"x{position}": x for position, x in enumerate(sorted(group.inputs))}
    leaves = {x: name for name, x in named.items()}
    formula = shortened(translate(leaves, matrices, is_reshape=nodes.is_reshape), is_16_bit=True)
    if not group.wholes <= {named[name] for name in formula.inputs}:  # As with `zeros_like`.
        return
    read = [
        Reshaped(x, frame) if x in group.wholes else launches.in_frame(x, group.inputs[x], frame)
        for x in map(named.__getitem__, formula.inputs)
    ]
    options: Any = *place.args[1:-1], formula.text
    with graph.inserting_before(place):
        inputs = [launches.reshaped(graph, x.node, x.shape, list(group.inputs)) for x in read]
        call = casts.call_from(list(map(value, inputs)), *options)
        node = nodes.add(graph, casts.operator, (inputs, *options), launches.fake_results(call))

    for position, old in enumerate(group.calls):
        for result in list(old.users):
            assert result.target is operator.getitem and isinstance(result.args[1], int)
            result.args = node, position * len(value(old)) + result.args[1]
    notes.fused(f"fp8 cast of {notes.shape_text(frame)}", nodes.names(sorted(group.steps)))
    nodes.erase_unused({*group.calls, *group.steps})
