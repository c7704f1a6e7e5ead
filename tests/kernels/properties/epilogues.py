"""Products with a written epilogue, and the gradients of written and built-in ones."""

import itertools
import math

import torch
import torch.nn.functional as F

from tests.formulas.functions import capped, rbf
from tests.kernels import compile_for
from tests.kernels.properties.drawing import Operator, Trial, among
from tests.ops.test_epilogue import every_axis
from tests.reference import ACTIVATIONS, DEVICE, DTYPES, _product, assert_within, randn
from tritongemm.dispatch.description import SECOND_PRODUCT
from tritongemm.dispatch.pointwise import Pointwise, Tail
from tritongemm.dispatch.product import Product
from tritongemm.formulas.derivatives import change_name
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.tracing import PRODUCT, input_name
from tritongemm.runtime.call import Call

# The error of a few elementwise steps, for values near 1. Where every result is bf16, activations
# use a tanh that is good to 2⁻¹¹. The usual one is good to 2⁻¹⁸, and float64's to a few units.
ROUGH_ERROR, FLOAT32_ERROR, FLOAT64_ERROR = 2**-11, 2**-17, 2**-46


def masked(product, keep, ids):
    return torch.where(keep & (ids != 2), F.gelu(product), 0)


# Between them they read every shape and kind of input. With each are the arguments that follow its
# product, which is M×N.
WRITTEN = {
    "capped": (capped, lambda matrix, m, n: (matrix(1, n), 30.0)),
    "rbf": (rbf, lambda matrix, m, n: (matrix(m, 1), matrix(1, n), 0.01)),
    "masked": (
        masked,
        lambda matrix, m, n: (matrix(m, n) > 0, torch.randint(4, (m, 1), device=DEVICE)),
    ),
    "every_axis": (
        every_axis,
        lambda matrix, m, n: (randn(), matrix(m, 1), matrix(1, n), matrix(m, n), 3),
    ),
}


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def _widened(args):
    return [x.double() if _is_float(x) else x for x in args]


def _listed(values):
    return [values] if torch.is_tensor(values) else list(values)


def _error_of_evaluating(results, args):
    """For each element. No step's value is much larger than the product of the arguments' sizes."""
    dtypes = {x.dtype for x in results}
    unit = ROUGH_ERROR if dtypes == {torch.bfloat16} else FLOAT32_ERROR
    unit = FLOAT64_ERROR if torch.float64 in dtypes else unit
    return unit * math.prod(1 + x.abs() for x in _widened(args) if _is_float(x))


def assert_epilogue(results, function, products, args=()):
    """The results are `function(*products, *args)`. A product is its exact value and its bound.

    A result may move as far as it does when the products move by their bounds, even over a step.
    """
    exact, wide = [value for value, _ in products], _widened(args)
    ends = itertools.product(*[(value - bound, value + bound) for value, bound in products])
    at_ends = zip(*(_listed(function(*end, *wide)) for end in ends), strict=True)
    evaluating = _error_of_evaluating(results, [*exact, *args])
    for result, right, moved in zip(
        results, _listed(function(*exact, *wide)), at_ends, strict=True
    ):
        reach = (torch.stack(moved).double() - right.double()).abs().amax(0)
        assert_within(result, right.double(), reach + evaluating)


def written(matrix, m, n, k, *, name, batch):
    function, arguments = WRITTEN[name]
    a, b, args = matrix(*batch, m, k), matrix(k, n), arguments(matrix, m, n)
    call = compile_for.written(function, a, b, *args)
    return Trial(call, lambda *results: assert_epilogue(results, function, [_product(a, b)], args))


def written_gradient(matrix, m, n, _, *, name):
    function, arguments = WRITTEN[name]
    product, args = matrix(m, n), arguments(matrix, m, n)
    forward = compile_for.written(function, product, product.new_empty(n, n), *args)
    names = PRODUCT, *map(input_name, range(len(forward.operation.others)))
    tail = Tail(parse(forward.operation.formula), names, forward.numbers)
    changes = [matrix(m, n).to(x) for x in forward.operation.dtypes if x.is_floating_point]
    return _gradient(name, tail, function, [product, *args], changes)


def built_in_gradient(matrix, m, n, _, *, activation, is_gated):
    def function(gate, up=1):
        return ACTIVATIONS[activation](gate) * up

    formula = Product("test", activation=activation).tail({"second_b": True} if is_gated else {})
    tail = Tail(formula, (PRODUCT, SECOND_PRODUCT)[: 1 + is_gated])
    args = [matrix(m, n) for _ in tail.names]
    return _gradient(activation, tail, function, args, changes=[matrix(m, n)])


def _gradient(name, tail, function, args, changes):
    """Of every float among `args`, from the `changes` of the first results. It is one pass."""
    product, tensors = args[0], [x for x in args if torch.is_tensor(x)]
    derived = tail.gradients(wanted=list(map(_is_float, tensors)), outputs=range(len(changes)))
    named = dict(zip(tail.names, tensors, strict=True))
    named |= {change_name(position): x for position, x in enumerate(changes)}
    dtypes = (product.dtype,) * len(derived.formula.outputs)
    operation = Pointwise(f"gradient of {name}", derived.formula, dtypes)

    def verify(*results):
        # The kernel leaves the sums over a broadcast to torch.
        wide = [x.double().expand_as(product).requires_grad_() if _is_float(x) else x for x in args]
        values = _listed(function(*wide))[: len(changes)]
        exact = torch.autograd.grad(values, list(filter(_is_float, wide)), _widened(changes))
        # The slope of gelu_tanh's argument grows as the product's square.
        sizes = sum(x.double().abs() for x in changes) * (1 + product.double().square())
        bound = sizes * _error_of_evaluating(results, args)
        for position, right in zip(derived.outputs, exact, strict=True):
            assert_within(results[position], right, bound)

    inputs = tuple(named[x] for x in derived.formula.inputs)
    return Trial(Call(operation, inputs, tail.numbers), verify)


OPERATORS = [
    Operator(
        written,
        each={"name": list(WRITTEN)},
        options={"dtype": among(DTYPES), "batch": among([(), (2,)])},
    ),
    Operator(written_gradient, each={"name": list(WRITTEN)}, options={"dtype": among(DTYPES)}),
    Operator(
        built_in_gradient,
        each={"activation": list(filter(None, ACTIVATIONS))},
        options={"dtype": among(DTYPES), "is_gated": among([False, True])},
    ),
]
