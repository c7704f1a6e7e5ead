"""A product with a formula that may have steps after its reductions, as `@epilogue` allows.

Those steps work on vectors, so they run in torch, with its broadcasting and its autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongemm.dispatch import checks, operators, reference, routing, serializing
from tritongemm.dispatch.description import float_dtype
from tritongemm.dispatch.product import Product
from tritongemm.formulas import evaluation, reductions
from tritongemm.formulas.expression import output_steps
from tritongemm.formulas.operators import narrowed
from tritongemm.formulas.parsing import parse
from tritongemm.runtime.call import Call
from tritongemm.spec.formula import FLOAT, MAX_TENSORS
from tritongemm.spec.sizes import dtype_name

_INPUTS = tuple(f"x{position}" for position in range(MAX_TENSORS))


def run(
    name: str,
    formula: str,
    dtypes: tuple[torch.dtype, ...],
    tensors: Sequence[Tensor],
    numbers: tuple[float, ...],
) -> list[Tensor]:
    """Run a formula on a @ b. `tensors` are a, b and the inputs that it names x0, x1 and so on."""
    a, b, *inputs = tensors
    product = Product(name, _INPUTS[: len(inputs)], dtypes, formula=formula)
    call = Call(product, (a, b, None, *inputs), numbers)
    if not product.reduces:
        return routing.run_all(call)
    if torch.compiler.is_compiling():  # A compiler takes the operator apart by itself.
        names = [dtype_name(x) for x in dtypes]
        return torch.ops.tritongemm.written(
            a, b, inputs, list(numbers), formula, names, None, False
        )
    return _with_reductions(call)


def _with_reductions(call: Call) -> list[Tensor]:
    """Run the steps up to the reductions as one product, and those after them in torch."""
    product, (a, b, *_) = call.operation, call.tensors
    checks.tensors(product.name, *call.tensors)
    shape = checks.Shapes(product.name, a.shape, b.shape).product()
    # The product of a vector is no larger than the operands, and an empty one has no kernel.
    if a.dim() == 1 or b.dim() == 1 or 0 in shape:
        return reference.in_steps(call, routing.run)

    formula, named = product.written, product.named(call.tensors)
    fused, whole, finishes, after = split = reductions.split(formula)
    floats = float_dtype(formula, a.dtype)
    dtypes = [product.dtypes[position] for position in whole]
    dtypes += [
        floats if fused.steps[step].kind == FLOAT else torch.int64
        for step in fused.outputs[len(whole) :]
    ]
    others = tuple(name for name in fused.inputs if name != reductions.PRODUCT)
    # Only a whole result that is wider than the operands needs a more accurate sum than theirs.
    is_rough = all(x.itemsize <= a.itemsize for x in dtypes[: len(whole)])
    inner = product._replace(
        others=others, dtypes=tuple(dtypes), formula=fused.text, sums_like_operands=is_rough
    )
    values = routing.run_all(Call(inner, (a, b, None, *map(named.get, others)), call.numbers))

    named |= {name: finish.of(values, shape) for name, finish in finishes.items()}
    inputs = {name: named[name] for name in after.inputs}
    rest = iter(_unshared(evaluation.evaluate(after, inputs, call.numbers), split))
    return [
        values[whole.index(position)] if position in whole else narrowed(next(rest), dtype)
        for position, dtype in enumerate(product.dtypes)
    ]


def _unshared(results: Sequence[Tensor], split: reductions.Split) -> list[Tensor]:
    """Copy each result that would be a view of an earlier one, as when two sums are one."""
    steps = output_steps(split.after)
    sources = [split.finishes[x.label].output if x.label in split.finishes else x for x in steps]
    return [x.clone() if sources[i] in sources[:i] else x for i, x in enumerate(results)]


def _written(
    a: Tensor,
    b: Tensor,
    inputs: list[Tensor],
    numbers: list[float],
    formula: str,
    dtypes: list[str],  # Their names, since an exported program cannot hold a list of dtypes.
    precision: str | None,
    save: bool,
) -> list[Tensor]:
    """Decompose the operator `written`, whose arguments may come from a file."""
    names = tuple(f"x{position}" for position in range(len(inputs)))
    product = Product("epilogue", names, serializing.dtypes_of(dtypes), precision, formula=formula)
    serializing.check_fit(parse(formula), product)
    serializing.check_numbers(parse(formula), len(numbers))
    call = Call(product._replace(saves=save), (a, b, None, *inputs), tuple(numbers))
    return _with_reductions(call) if product.reduces else routing.run_all(call)


operators.define_composite(
    "written(Tensor a, Tensor b, Tensor[] inputs, float[] numbers, str formula,"
    " str[] dtypes, str? precision, bool save) -> Tensor[]",
    _written,
)
