"""Cuts a formula in two, so that a kernel can be done with its vectors before it starts storing.

A bias that is added to the whole tile at once frees its registers for what follows.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tritongemm.formulas.expression import Expression, formula, product, values
from tritongemm.spec.formula import FLOAT, Formula, Parts, Step


class Halves(NamedTuple):
    early: Formula  # It turns the products and the vectors into as many new products.
    late: Formula  # It turns those into the outputs.


def split(whole: Formula, products: int, vectors: Collection[str]) -> Halves:
    """Cut a formula after its early steps with `vectors`: the inputs that are not whole tiles."""
    cuts = {_cut(whole, position, vectors): position for position in range(products)}
    early = [product(position) for position in range(products)]
    steps = iter(range(len(whole.steps)))

    def rebuilt(step: Step, arguments: list[Expression]) -> Expression:
        value = Expression.of(step, arguments)
        if (position := cuts.get(next(steps))) is None:
            return value
        early[position] = value
        return product(position)

    late = values(whole, rebuilt)
    return Halves(formula(*early), formula(*(late[position] for position in whole.outputs)))


def _cut(whole: Formula, position: int, vectors: Collection[str]) -> int | None:
    """Return the step after which to cut one product's steps, or None if there is no such step.

    The product starts a chain of steps that each have one reader, and read nothing else but
    vectors. The cut follows the last step of that chain that does read a vector.
    """

    def leaves(step: Step, arguments: list[set[str]]) -> set[str]:
        own = {"input": {step.label}, "product": {"product"}}.get(step.operator, set())
        return own.union(*arguments)

    reads, start = values(whole, leaves), Step("product", FLOAT, label=str(position))
    if start not in whole.steps:
        return None
    readers = defaultdict(set)
    for reader, step in enumerate(whole.steps):
        for argument in step.arguments:
            readers[argument].add(reader)
    at, cut = whole.steps.index(start), None
    while at not in whole.outputs:
        successor, *rivals = readers[at]
        step = whole.steps[successor]
        others = set[str]().union(*(reads[i] for i in step.arguments if i != at))
        if rivals or step.kind != FLOAT or Parts.of(step) or not others <= set(vectors):
            break
        at, cut = successor, successor if others else cut
    return cut
