"""Telling whether a forward's whole graph is `input @ weight.T + bias`, in one of its spellings.

The graph becomes a nested tuple, such as `("matmul", INPUT, (".T", WEIGHT))`, which is matched
against patterns. A pattern names every argument of every step, so nothing can go unnoticed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from tritongemm.models.accelerate import graphs

INPUT, WEIGHT, BIAS = ("input",), ("self", "weight"), ("self", "bias")
UNKNOWN = ("unknown",)
# The arguments that a call may give by name, in their order. Any other keyword is not understood.
KEYWORDS = {"linear": ("input", "weight", "bias"), "size": ("self", "dim")}


class Form(NamedTuple):
    """The way in which a forward writes its linear layer."""

    is_transposed: bool  # The module stores `weight.T`, as GPT-2's layers do.
    reads_bias: bool = False
    adds_bias: bool = False  # It adds that with a `+`, which broadcasts and promotes dtypes.


def match(graph: fx.Graph) -> Form | None:
    """Describe the graph's product, if it has one argument and no step that is not part of that."""
    terms: dict[fx.Node, Any] = {}
    *nodes, output = graph.nodes
    (result,) = output.args
    if sum(node.op == "placeholder" for node in nodes) != 1 or not isinstance(result, fx.Node):
        return None
    for node in nodes:
        if node.op.startswith("call") and not node.users:  # It may change something in place.
            return None
        terms[node] = _term(node, terms)
    match terms[result]:
        case ("add", term, ("self", "bias")) | ("add", ("self", "bias"), term):
            product = _of_any_rank(term)
            if product is None or product.reads_bias:
                return None
            return product._replace(reads_bias=True, adds_bias=True)
        case term:
            return _of_any_rank(term)


def _term(node: fx.Node, terms: dict[fx.Node, Any]) -> tuple[Any, ...]:
    """Return a node as a nested tuple, from the terms of the nodes that it reads."""
    if node.op == "placeholder":
        return INPUT
    if node.op == "get_attr":
        return "self", node.target
    name = graphs.operation(node)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), terms.__getitem__)
    named = KEYWORDS.get(name or "", ())[len(args) :][: len(kwargs)]
    if name is None or set(named) != set(kwargs):
        return UNKNOWN
    return (name, args[0]) if node.target is getattr else (name, *args, *map(kwargs.get, named))


def _of_any_rank(term: Any) -> Form | None:
    """Match the product of the input as it is, or of its rows with the leading sizes put back."""
    match term:
        case ("linear" | "matmul", *_):
            return _of_rows(term, _is_input)
        case ("view" | "reshape", inner, ("add", leading, (outputs,))):
            # A last size that is not the product's own would make the reshaping an error.
            is_size = any(_is_size(outputs, WEIGHT, index) for index in (0, 1, -1))
            if _is_size(leading, INPUT, slice(None, -1)) and (is_size or type(outputs) is int):
                return _of_rows(inner, _is_flattened_input)
    return None


def _of_rows(term: Any, is_rows: Callable[[Any], bool]) -> Form | None:
    """Match one call that multiplies, whose left operand passes `is_rows`."""
    bias = None
    match term:
        case ("linear", rows, weight):
            matrix = "t", weight
        case ("linear", rows, weight, bias):
            matrix = "t", weight
        case ("matmul" | "mm", rows, matrix):
            pass
        case ("addmm", bias, rows, matrix):
            pass
        case _:
            return None
    flips = _transpositions(matrix)
    if flips is None or not is_rows(rows) or bias not in (None, BIAS):
        return None
    return Form(is_transposed=flips % 2 == 0, reads_bias=bias == BIAS)


def _transpositions(term: Any) -> int | None:
    """Count how often the term transposes the weight. Return None if it does anything else."""
    match term:
        case ("self", "weight"):
            return 0
        case (".T" | ".mT" | "t", inner):
            pass
        case ("transpose", inner, int(first), int(second)) if (first - second) % 2:
            pass
        case _:
            return None
    flips = _transpositions(inner)
    return None if flips is None else flips + 1


def _is_input(term: Any) -> bool:
    return term == INPUT


def _is_flattened_input(term: Any) -> bool:
    match term:
        case ("view" | "reshape", tensor, -1, last) | ("view" | "reshape", tensor, (-1, last)):
            return tensor == INPUT and _is_size(last, INPUT, -1)
    return False


def _is_size(term: Any, tensor: tuple[str, ...], index: int | slice) -> bool:
    """Whether the term is `tensor.shape[index]`, in one of its spellings."""
    return term in (
        ("size", tensor, index),
        ("getitem", ("size", tensor), index),
        ("getitem", (".shape", tensor), index),
    )
