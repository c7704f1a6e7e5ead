"""Where an epilogue ends, and the passes that are then left to Inductor.

Fusing more is not always better. A step that feeds a norm would be stored in float32, and Inductor
would read that in place of the product.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.formulas.translation import reachable
from tritongemm.models.inductor import nodes, regions
from tritongemm.models.inductor.heads import Head
from tritongemm.models.inductor.nodes import is_reshape, value
from tritongemm.models.inductor.regions import Needs

MAX_WHOLE_INPUTS = 3  # Shared memory has buffers for no more, beside enough stages.
# What a byte that an epilogue moves costs, against one of a pass. It mostly hides behind the MMAs.
EPILOGUE_SHARE = 0.25


class Passes(NamedTuple):
    """The work of Inductor's that directly follows a launch."""

    nbytes: int
    is_launched: bool  # Whether it takes a kernel before the next library call can start.


class Cut(NamedTuple):
    """A product with the steps that are to be its epilogue."""

    head: Head
    members: dict[Node, Needs]
    outputs: list[Node]  # The results and members that anything else reads.
    inputs: dict[Node, Any]  # With the shape that each broadcasts to.
    passes: Passes

    @property
    def whole_inputs(self) -> list[Node]:
        """The inputs that have as many elements as the product."""
        size = nodes.elements(next(iter(self.head.results)))
        read = *self.inputs, *self.head.inputs.values()
        return [x for x in read if nodes.elements(x) == size and regions.varies_by_row(x)]

    @property
    def steps(self) -> list[Node]:
        """The members and the repeated steps, in the graph's order, without their reshapes."""
        every = set(self.members).union(*(needs.repeated for needs in self.members.values()))
        return sorted(x for x in every if not is_reshape(x))

    @property
    def traffic(self) -> float:
        """The bytes that the epilogue and the passes after it move, weighted by their cost."""
        own = sum(map(nodes.nbytes, (*self.outputs, *self.inputs)))
        return self.passes.nbytes + EPILOGUE_SHARE * own


def bare(head: Head) -> Cut:
    """Return the cut that fuses no step."""
    return _cut(head, {}, _waiting_test(head))


def promising(head: Head) -> list[Cut]:
    """Return the cuts that move fewer bytes than the bare one, with the fewest first."""
    waits = _waiting_test(head)
    nothing = _cut(head, {}, waits)
    found = [_cut(head, members, waits) for members in _shrinking(regions.grow(head))]
    found = [x for x in found if x.traffic < nothing.traffic and _is_harmless(x)]
    return sorted(found, key=lambda x: (x.traffic, len(x.members)))


def _shrinking(members: dict[Node, Needs]) -> Iterator[dict[Node, Needs]]:
    """Yield the members, and then ever fewer, by dropping the last that a pass could run."""
    while members:
        ends = [x for x in members if not any(user in members for user in x.users)]
        if not any(is_reshape(x) for x in ends):
            yield members
        loose = [
            x
            for x in ends
            if is_reshape(x) or x.target in nodes.REDUCTIONS or not nodes.is_stored(x)
        ]
        if not loose:
            return
        last = max(loose, key=lambda x: (is_reshape(x), x))
        members = {x: needs for x, needs in members.items() if x is not last}


def _cut(head: Head, members: dict[Node, Needs], waits: Callable[[Node], bool]) -> Cut:
    def is_read_elsewhere(node: Node) -> bool:
        return any(x not in members or (is_reshape(x) and is_read_elsewhere(x)) for x in node.users)

    values = [*head.results, *(x for x in members if not is_reshape(x))]
    outputs = list(filter(is_read_elsewhere, values))
    inputs = {x: shape for needs in members.values() for x, shape in needs.inputs.items()}
    return Cut(head, members, outputs, inputs, _passes(outputs, set(values), waits))


def _waiting_test(head: Head) -> Callable[[Node], bool]:
    """Return a test of whether a node has to wait for a later library call."""
    ready = set(head.results)

    def is_unknown(node: Node) -> bool:
        return node not in ready and node > head.place

    def waits(node: Node) -> bool:
        seen = set()
        for x in reachable([node], lambda x: x.all_input_nodes, is_unknown):
            if nodes.is_library_call(x):
                return True
            seen.add(x)
        ready.update(seen)
        return False

    return waits


def _passes(outputs: list[Node], fused: set[Node], waits: Callable[[Node], bool]) -> Passes:
    """Count what the steps that follow the outputs read and write, as if they were one pass."""
    first = [reader for x in outputs for reader in nodes.readers(x)]
    steps = set(
        reachable(
            first,
            neighbours=lambda x: [] if waits(x) else nodes.readers(x),
            is_included=lambda x: x not in fused and nodes.is_in_a_pass(x),
        )
    )

    read: set[Node] = set()
    seen, pending = set(steps), [x for step in steps for x in step.all_input_nodes]
    while pending:
        if (node := nodes.base(pending.pop())) not in seen:
            seen.add(node)
            if node in fused or nodes.is_stored(node) or not nodes.is_elementwise(node):
                read.add(node)
            else:
                pending += node.all_input_nodes
    written = list(filter(nodes.is_stored, steps))
    return Passes(sum(map(nodes.nbytes, (*read, *written))), not all(map(waits, written)))


def _is_harmless(cut: Cut) -> bool:
    """Say whether it takes no more memory than Inductor would, and is about as accurate."""
    results, wholes, steps = cut.head.results, cut.whole_inputs, set(cut.steps)
    made = [x for x in cut.outputs if x not in results and x.target not in nodes.REDUCTIONS]
    dropped = [x for x in results if x not in cut.outputs]
    used_up = [x for x in map(nodes.base, wholes) if steps.issuperset(nodes.readers(x))]

    # A value that Inductor would have kept in registers may only take the place of a product.
    unstored = [x for x in made if not nodes.is_stored(x)]
    widest = max(map(nodes.nbytes, (*results, *wholes)))
    fits = len(unstored) <= len(dropped) and all(nodes.nbytes(x) <= widest for x in unstored)
    # Values that it would have computed only after other library calls must free as much.
    if all(x > nodes.next_library_call(cut.head.calls[-1]) for x in made):
        freed = *dropped, *filter(inductor.is_freed_after_use, used_up)
        fits &= sum(map(nodes.nbytes, made)) <= sum(map(nodes.nbytes, freed))

    # Storing a residual stream rounds it, which costs more than the product's own rounding did.
    # Inductor does that too, but only after several additions.
    is_stream = len(wholes) == 1 and not used_up
    rounds_stream = is_stream and any(value(x).element_size() == 2 for x in unstored)
    return fits and not rounds_stream and len(wholes) <= MAX_WHOLE_INPUTS
