"""Translates an FX graph of aten operators, which changes nothing in place, into a formula.

Of each node's `meta["val"]` only the dtype and the rank are read, so the caller checks the sizes.
A node with `meta["no_grad"]` stops gradients. `_to_copy` rounds to its dtype, and
`convert_element_type`, which only promotes types, does not.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tritongemm.formulas import lowering, reductions
from tritongemm.formulas.expression import Expression, Value, cast, formula, kind_of, tensor, where
from tritongemm.formulas.lowering import LOWERINGS, REDUCTION_LOWERINGS, CannotFuseError
from tritongemm.formulas.operators import CASTS, through
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.spec.formula import FLOAT, INT, MAX_STEPS, Formula

_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne", "isinf", "isposinf", "isneginf"


class UnknownDtypeError(CannotFuseError):
    """A value has a dtype that formulas lack, which the message names."""


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bool, torch.int64, *CASTS):
        raise UnknownDtypeError(dtype)


def operator_name(target: Any) -> str:
    """Name one of torch's own operators without its overload, and anything else in full."""
    is_torchs = getattr(target, "namespace", None) in ("aten", "prims")
    return target.overloadpacket.__name__ if is_torchs else repr(target)


def reachable(
    starts: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    is_included: Callable[[Node], bool],
) -> Iterator[Node]:
    """Yield each node that `neighbours` leads to, once. A path ends before one that is left out."""
    seen, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in seen and is_included(node):
            seen.add(node)
            yield node
            pending += neighbours(node)


def tensor_arguments(node: Node) -> list[Node]:
    """Return the nodes among its arguments, but not the sizes inside a shape."""
    arguments = *node.args, *node.kwargs.values()
    return list(dict.fromkeys(x for x in arguments if isinstance(x, Node)))


def translate(
    leaves: Mapping[Node, str | Expression],
    outputs: Sequence[Node],
    lift: Callable[[float], Value] = lambda number: number,
    is_reshape: Callable[[Node], bool] = lambda _: False,
) -> Formula:
    """Make the formula that computes `outputs` from `leaves`, or raise CannotFuseError.

    A leaf is an input's name, such as PRODUCT, or an expression. `lift` may replace each number
    that an operator is given, so that the formula does not hold its value. `is_reshape` picks out
    the nodes that change no value, but only a shape.
    """

    def read_by(node: Node) -> list[Node]:
        return tensor_arguments(node)[: 1 if is_reshape(node) else None]

    nodes = reachable(outputs, read_by, lambda x: x not in leaves)
    translator = _Translator(leaves, sorted(nodes), lift, is_reshape)
    result = formula(*map(translator.output, outputs))
    if len(result.steps) > MAX_STEPS:
        raise CannotFuseError(f"more than {MAX_STEPS} steps")
    try:
        reductions.check(result)
    except ValueError as error:
        raise CannotFuseError(error) from None
    return result


class _Translator:
    """Works out the expression of each of `nodes`, which are in the graph's order."""

    def __init__(
        self,
        leaves: Mapping[Node, Any],
        nodes: list[Node],
        lift: Callable,
        is_reshape: Callable,
    ) -> None:
        self._lift = lift
        self._is_double = any(
            leaves[x] == PRODUCT and _val(x).dtype == torch.double for x in leaves
        )
        self._reduces = any(operator_name(x.target) in REDUCTION_LOWERINGS for x in nodes)
        self._values: dict[Any, Any] = {
            node: tensor(leaf, kind_of(_val(node).dtype)) if isinstance(leaf, str) else leaf
            for node, leaf in leaves.items()
        }
        for node in nodes:
            name = operator_name(node.target)
            if node.target is operator.getitem:
                self._values[node] = self._values[node.args[0]][node.args[1]]
            elif is_reshape(node):
                self._values[node] = self._values[node.args[0]]
            elif name in LOWERINGS:
                self._values[node] = self._elementwise(name, node)
            elif name in REDUCTION_LOWERINGS and len(node.all_input_nodes) == 1:
                self._values[node] = self._reduction(name, node, *node.args, **node.kwargs)
            else:
                raise CannotFuseError(f"{name}, which is not an operation that it knows")

    def output(self, node: Node) -> Expression:
        """Give a node's expression without a last cast, since storing the result rounds it."""
        value, dtype = self._values[node], _val(node).dtype
        is_rounding = dtype != torch.float64 and value.operator == CASTS.get(dtype)
        return value.arguments[0] if is_rounding else value

    def _elementwise(self, name: str, node: Node) -> Expression:
        def operand(key: int | str, x: Any) -> Any:
            return x if lowering.is_option(name, key, x) else self._operand(x, _val(node))

        operands = [operand(position, x) for position, x in enumerate(node.args)]
        keywords = {key: operand(key, x) for key, x in node.kwargs.items()}
        if name in _COMPARISONS:
            operands = _as_compared([_val(x) for x in node.args], operands)
        value = LOWERINGS[name](*operands, **keywords)
        if name == "scalar_tensor":  # Like a number, it takes the precision of what it meets.
            return cast(value, kind_of(_val(node).dtype))
        if name in lowering.SHAPED_LIKE and self._reduces:
            # A constant has no shape of its own. This gives it the operand's, whole or reduced.
            value = where(operands[0], value, value)
        return self._result(node, value, _val(node).dtype, rounds=name == "_to_copy")

    def _reduction(self, name: str, node: Node, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Give one expression, or a list for an operator with values and indices."""
        value, results = self._values[x], _val(node)
        if (dtype := kwargs.pop("dtype", None)) not in (None, _val(x).dtype):
            value = self._result(node, value, dtype, rounds=True)
        values = REDUCTION_LOWERINGS[name](value, _val(x).dim(), *args, **kwargs)
        if isinstance(results, Tensor):
            return self._result(node, values[0], results.dtype)
        return [self._result(node, y, z.dtype) for y, z in zip(values, results, strict=True)]

    def _operand(self, argument: Any, result: Tensor) -> Any:
        """Give an argument's value, in a type as wide as that in which torch computes `result`."""
        if isinstance(argument, complex):
            raise CannotFuseError("a complex number")
        value = self._values[argument] if isinstance(argument, Node) else argument
        value = self._lift(value) if type(value) in (int, float) else value
        if result.is_floating_point():  # Then no part of it is integer arithmetic, which wraps.
            if type(value) is int:
                return float(value)
            if isinstance(value, Expression) and value.kind == INT:
                return cast(value, FLOAT)
        x = _val(argument)
        is_double = isinstance(x, Tensor) and x.dtype == torch.float64
        return self._widened(value) if is_double and (x.dim() or not result.dim()) else value

    def _result(self, node: Node, x: Value, dtype: torch.dtype, rounds: bool = False) -> Expression:
        """Give x a dtype. Integers wrap as torch's do, but a float is only rounded if `rounds`."""
        check_dtype(dtype)
        value = cast(x, kind_of(dtype))
        if dtype == torch.float64:
            value = self._widened(value)
        elif dtype in CASTS and (rounds or value.kind == INT):
            value = through(dtype, value)
        stops_gradients = value.kind == FLOAT and node.meta.get("no_grad")
        return Expression("no_grad", FLOAT, (value,)) if stops_gradients else value

    def _widened(self, value: Expression) -> Expression:
        is_wide = self._is_double or value.operator == CASTS[torch.float64]
        return value if is_wide else through(torch.float64, value)


def _val(x: Any) -> Any:
    return x.meta["val"] if isinstance(x, Node) else x


def _as_compared(arguments: list[Any], values: list[Any]) -> list[Any]:
    """Round the operands of a comparison where torch's rounding decides its result.

    A value that its dtype cannot hold equals infinity. And a bf16 input that was filled with
    -10000 equals -10000, since torch rounds that number too.
    """
    dtype = torch.result_type(arguments[0], arguments[-1])
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return values
    if len(arguments) == 1 or any(isinstance(x, float) and math.isinf(x) for x in arguments):
        return [through(dtype, cast(x, FLOAT)) for x in values]
    pairs = list(zip(arguments, values, strict=True))
    in_dtype = [(x, value) for x, value in pairs if isinstance(x, Tensor) and x.dtype == dtype]
    if not any(_is_stored(value) for _, value in in_dtype):
        return values
    kept = [value for x, value in in_dtype if x.dim()]  # A 0-D tensor may stand for a number.
    return [x if x in kept else through(dtype, cast(x, FLOAT)) for x in values]


def _is_stored(x: Expression) -> bool:
    """Say whether x has the very value that torch's tensor has: it is an input, or was cast."""
    return x.operator in CASTS.values() or (x.operator == "input" and x.label != PRODUCT)
