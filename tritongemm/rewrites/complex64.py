"""A complex product as one real product, between two passes. It takes one of two forms.

In memory a complex row is a real one of twice the length, so a is read where it lies:

- By rows, a is M × 2K. Each row of b is written out, and below it i times that row. Their product
  is the result, with its parts already side by side.
- By columns, a is 2M × K, and gives re(a) @ b and im(a) @ b in alternate rows. A last pass joins
  those.

The last pass also applies alpha, beta and the addend. Either operand may take the place of a.
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.formulas.expression import Expression, apply, formula, number, tensor, where
from tritongemm.kernels import copies
from tritongemm.kernels.device import pointers
from tritongemm.kernels.pointwise import Pointwise
from tritongemm.rewrites import swap
from tritongemm.spec.layout import COLUMNS, ROWS, Address, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.program import Launch

# The two sign bits of a complex64 that is read as one integer.
REAL_SIGN, IMAGINARY_SIGN = tl.constexpr(1 << 31), tl.constexpr(1 << 63)


@triton.jit
def tritongemm_complex_copy(
    source: pointers.View,
    target: pointers.View,
    turned: pointers.View,
    CONJUGATE: tl.constexpr,
    CLOCKWISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy complex values, and store them times i (or −i, with CLOCKWISE) in `turned`.

    Only bits move, so an infinity stays an infinity.
    """
    matrix, row, column, z = copies.read(source, target, ROWS, COLUMNS, PDL)
    if CONJUGATE:
        z ^= IMAGINARY_SIGN
    pointers.store(target, matrix, row, column, z)
    if turned is not None:
        z = (z << 32 | z >> 32) ^ (IMAGINARY_SIGN if CLOCKWISE else REAL_SIGN)
        pointers.store(turned, matrix, row, column, z)


class Complex(NamedTuple):
    """A complex value in a formula, as an expression for each of its parts."""

    real: Expression
    imag: Expression

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def times(self, factor: "Complex") -> "Complex":
        """Multiply, without letting a real factor turn one part's infinity into the other's NaN."""
        is_real = apply("eq", factor.imag, 0.0)
        real = self.real * factor.real - where(is_real, 0.0, self.imag * factor.imag)
        return Complex(real, self.imag * factor.real + where(is_real, 0.0, self.real * factor.imag))


def as_real(problem: Problem, conjugated: Container[int]) -> Problem:
    """Turn a folded complex problem into a real one, in the form that needs least workspace.

    `conjugated` has the positions of the tensors that are conjugate views. The problem's epilogue
    is that of `addmm`. The call's numbers are the real parts of alpha and beta, and then their
    imaginary parts.
    """
    if problem.invariant:  # The forms sum in different orders, so M must not choose among them.
        return _by_rows(problem, conjugated)
    forms = [
        form(oriented, conjugated)
        for oriented in (problem, swap.transposed(problem))
        for form in (_by_rows, _by_columns)
    ]
    return min(filter(None, forms), key=_bytes_in_workspaces)


def _bytes_in_workspaces(problem: Problem) -> int:
    layouts = problem.a.layout, problem.b.layout, problem.out
    return sum(x.nbytes for x in layouts if not isinstance(x.address.buffer, int))


def _by_rows(problem: Problem, conjugated: Container[int]) -> Problem:
    a, b, out = problem.a.layout, problem.b.layout, problem.out
    before, after = [], []
    if not _has_dense_rows(a):
        a = _workspace(a, "copy of a")
        before += _copying(problem, problem.a.layout, a)
    doubled = _workspace(b, "b and i times b", rows=2 * b.shape[ROWS])
    plain, turned = _alternate_rows(doubled)
    a_is_conjugated = problem.a.layout.address.buffer in conjugated
    b_is_conjugated = b.address.buffer in conjugated
    before += _copying(
        problem, b, plain, turned=turned, conjugate=b_is_conjugated, clockwise=a_is_conjugated
    )
    is_bare = not (problem.epilogue.inputs or problem.epilogue.formula.numbers)
    if not (is_bare and _has_dense_rows(out) and out.address.buffer not in conjugated):
        out = _workspace(out, "product")
        after = _last_pass(problem, conjugated, out)
    return _real_problem(problem, _real_rows(a), doubled, out, before, after)


def _by_columns(problem: Problem, conjugated: Container[int]) -> Problem | None:
    a, b = problem.a.layout.transposed(), problem.b.layout
    if not _has_dense_rows(a):
        return None
    copy = _workspace(b, "copy of b")
    before = _copying(problem, b, copy, conjugate=b.address.buffer in conjugated)
    products = _workspace(problem.out, "products", rows=2 * problem.m)
    after = _last_pass(problem, conjugated, *_alternate_rows(products))
    return _real_problem(problem, _real_rows(a).transposed(), copy, products, before, after)


def _real_problem(
    problem: Problem, a: Layout, b: Layout, out: Layout, before: list[Launch], after: list[Launch]
) -> Problem:
    """Build the real problem, from an `a` that is real already and a complex `b` and `out`."""
    return replace(
        problem,
        a=Operand(a),
        b=Operand(_real_rows(b)),
        epilogue=Epilogue(outputs=(_real_rows(out),)),
        features=("complex",),
        before=tuple(before),
        after=tuple(after),
    )


def _has_dense_rows(x: Layout) -> bool:
    return x.strides[COLUMNS] == 1 or x.shape[COLUMNS] == 1


def _real_rows(x: Layout) -> Layout:
    real = _parts(x)[0]
    return real.viewed((*x.shape[:-1], 2 * x.shape[COLUMNS]), (*real.strides[:-1], 1))


def _parts(x: Layout) -> tuple[Layout, Layout]:
    real = replace(x, dtype=torch.float32, strides=tuple(2 * stride for stride in x.strides))
    after_real = Address(x.address.buffer, x.address.offset + real.dtype.itemsize)
    return real, replace(real, address=after_real, aligned=False)


def _workspace(x: Layout, purpose: str, rows: int | None = None) -> Layout:
    return x.workspace_for_copy(purpose, rows=rows or x.shape[ROWS], columns=x.shape[COLUMNS])


def _alternate_rows(x: Layout) -> list[Layout]:
    *batch, rows, columns = x.shape
    *outer, row, column = x.strides
    shape, strides = (*batch, rows // 2, columns), (*outer, 2 * row, column)
    return [x.sliced(ROWS, first).viewed(shape, strides) for first in (0, 1)]


def _copying(
    problem: Problem,
    source: Layout,
    target: Layout,
    *,
    turned: Layout | None = None,
    conjugate: bool = False,
    clockwise: bool = False,
) -> list[Launch]:
    def as_integers(x: Layout) -> Layout:
        x = replace(x, dtype=torch.uint64).distinct()
        return x.transposed() if x.shape[ROWS] > x.shape[COLUMNS] < copies.NARROW else x

    if not problem.k:
        return []
    source, target = as_integers(source), as_integers(target)
    launch = copies.launch(
        tritongemm_complex_copy,
        problem.device,
        source,
        target,
        tile=copies.tile_to_read(source),
        turned=turned and pointers.view(as_integers(turned)),
        CONJUGATE=conjugate,
        CLOCKWISE=clockwise,
    )
    return [launch]


def _last_pass(
    problem: Problem, conjugated: Container[int], product: Layout, by_imag: Layout | None = None
) -> list[Launch]:
    """Return the pass that joins the products, and applies alpha, beta and the addend.

    `product` is a @ b. If `by_imag` is given, `product` is re(a) @ b and `by_imag` is im(a) @ b.
    """
    inputs: dict[str, Layout] = {}

    def read(name: str, x: Layout) -> Complex:
        inputs[f"{name}.real"], inputs[f"{name}.imag"] = _parts(x)
        return signed(Complex(tensor(f"{name}.real"), tensor(f"{name}.imag")), x)

    def signed(z: Complex, x: Layout) -> Complex:
        return Complex(z.real, -z.imag) if x.address.buffer in conjugated else z

    def scaled(z: Complex, factor: int) -> Complex:
        is_scaled = problem.epilogue.formula.numbers > 0
        return z.times(Complex(number(factor), number(factor + 2))) if is_scaled else z

    value = read("product", product)
    if by_imag:
        z = read("by_imag", by_imag)
        is_conjugated = problem.a.layout.address.buffer in conjugated
        value = value.plus(Complex(z.imag, -z.real) if is_conjugated else Complex(-z.imag, z.real))
    value = scaled(value, factor=0) if problem.k else value
    for addend in problem.epilogue.inputs:
        value = value.plus(scaled(read("addend", addend), factor=1))
    ending = Epilogue.of(formula(*signed(value, problem.out)), inputs, _parts(problem.out))
    ending = ending.map(Layout.transposed) if problem.out.column_major else ending
    last, kernel = Problem.without_product(problem.device, ending), Pointwise()
    return kernel.program(last, kernel.configs(last)[0])
