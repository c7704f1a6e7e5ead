"""Reading the steps after a layer as a formula, and telling which activation that formula is."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import fx, nn

from tritongemm.models.accelerate import graphs
from tritongemm.models.accelerate.forwards import UnprovenError
from tritongemm.models.accelerate.polynomials import NoMatchError, Polynomial, apply, of, variable


def _tanh_argument(x: Polynomial) -> Polynomial:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


# The formulas of each activation that our kernels have. The first is its definition.
SPELLINGS: dict[str, list[Callable[[Polynomial], Polynomial]]] = {
    "relu": [partial(apply, "relu")],
    "gelu": [lambda x: 0.5 * x * (1 + apply("erf", x / math.sqrt(2)))],
    "gelu_tanh": [
        lambda x: 0.5 * x * (1 + apply("tanh", _tanh_argument(x))),
        lambda x: x * apply("sigmoid", 2 * _tanh_argument(x)),
    ],
    "silu": [lambda x: x * apply("sigmoid", x), lambda x: 0.5 * x * (1 + apply("tanh", x / 2))],
}


def activation(formula: Polynomial, gate: Polynomial, up: Polynomial | float = 1) -> str | None:
    """Name the activation for which the formula is `activation(gate) * up`, if any."""
    for name, spellings in SPELLINGS.items():
        if any(formula.matches(spelling(gate) * up) for spelling in spellings):
            return name
    return None


def halves(whole: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Return the variables for the two halves of a layer's outputs."""
    return variable(f"{whole.text}[0]"), variable(f"{whole.text}[1]")


class Reader:
    """Gives each node of a graph its formula, or raises `NoMatchError`.

    A step is read only if it is in `steps`, and has no argument that its function there lacks. So a
    slice, a cast or an `alpha=` can never go unnoticed.
    """

    def __init__(self, children: Mapping[str, nn.Module]) -> None:
        self.children = children
        self.values: dict[fx.Node, Any] = {}
        self.has_power = False
        # The values that a step has changed in place, or split. Nothing may read them afterwards.
        self._spent: set[Polynomial] = set()
        self.steps: dict[str | None, Callable[..., Any]] = {
            "add": lambda a, b, /: of(a) + b,
            "mul": lambda a, b, /: of(a) * b,
            "truediv": lambda a, b, /: of(a) / b,
            "pow": self._power,
            "erf": lambda x, /: apply("erf", of(x)),
            "tanh": lambda x, /: apply("tanh", of(x)),
            "sigmoid": lambda x, /: apply("sigmoid", of(x)),
            "relu": partial(self._activated, "relu"),
            "relu_": lambda x, /: self._activated("relu", x, inplace=True),
            "silu": partial(self._activated, "silu"),
            "gelu": self._gelu,
            "chunk": self._chunk,
            "getitem": self._half,
        }

    def read(self, node: fx.Node) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        step: Callable[..., Any]
        if node.op == "call_module":
            step = partial(self._call, self.children[str(node.target)])
        elif (name := graphs.operation(node)) in self.steps:
            step = self.steps[name]
        else:
            raise NoMatchError
        try:
            self.values[node] = step(*args, **kwargs)
        except TypeError:  # It has an argument that we do not know.
            raise NoMatchError from None

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values or self.values[node] in self._spent:
            raise NoMatchError
        return self.values[node]

    def _call(self, child: nn.Module, x: Polynomial, /) -> Any:
        """Read a module such as `nn.GELU` as if its forward stood here."""
        try:
            nodes = list(graphs.trace(child).graph.nodes)
        except UnprovenError:
            raise NoMatchError from None
        if nodes[0].op != "placeholder" or not isinstance(nodes[-1].args[0], fx.Node):
            raise NoMatchError
        argument, *steps, output = nodes
        self.values[argument] = x
        for step in steps:
            if step.op == "call_module":  # We would skip it, and any hooks that it gets.
                raise NoMatchError
            self.read(step)
        return self._value(output.args[0])

    def _power(self, base: Polynomial, /, exponent: float) -> Polynomial:
        self.has_power = True
        return of(base) ** exponent

    def _activated(self, name: str, x: Polynomial, /, inplace: bool = False) -> Polynomial:
        if inplace:
            self._spent.add(x)
        return SPELLINGS[name][0](of(x))

    def _gelu(self, x: Polynomial, /, *, approximate: str = "none") -> Polynomial:
        if approximate not in ("none", "tanh"):
            raise NoMatchError
        return self._activated("gelu" if approximate == "none" else "gelu_tanh", x)

    def _chunk(self, x: Polynomial, /, chunks: int, dim: int = 0) -> tuple[Polynomial, Polynomial]:
        """Split a layer's outputs in two. Only -1 names their dimension in every rank."""
        is_variable = of(x).text.isidentifier() and x.coefficients == (1,)
        if not is_variable or (chunks, dim) != (2, -1):
            raise NoMatchError
        self._spent.add(x)
        return halves(x)

    def _half(self, pair: object, index: object, /) -> Polynomial:
        """Pick one of `chunk`'s two halves. Any other indexing is of a tensor, and is refused."""
        if not (isinstance(pair, tuple) and isinstance(index, int) and -2 <= index < 2):
            raise NoMatchError
        return pair[index]
