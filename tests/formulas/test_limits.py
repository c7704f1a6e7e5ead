"""A formula that is too large, or that a damaged program holds, is refused with the cause."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.reference import randn
from tritongemm import epilogue
from tritongemm.spec.formula import MAX_STEPS

PRODUCT = ["input", "float", [], "product"]
ROW = "[[-1], false, 1]"  # The label of a reduction along each row.


def text(*steps, outputs=None):
    outputs = [len(steps) - 1] if outputs is None else outputs
    return json.dumps({"format": 1, "steps": steps, "outputs": outputs})


def reducing(name, label, kind="float"):
    return text(PRODUCT, [name, kind, [0], label])


def as_exported(formula, a, dtypes=("float32",)):
    """The call in an exported program, with one number and no other tensor."""
    return torch.ops.tritongemm.written(a, a, [], [2.0], formula, list(dtypes), None, False)


DAMAGED = [
    ("[" * 100_000, "nested too deeply"),
    (" " * 10**6, "characters"),
    ("{}", "no 'format'"),
    ('{"format": 2}', "newer"),
    (text(PRODUCT, outputs=[]), "0 outputs"),
    (text(PRODUCT, outputs=[0] * 9), "9 outputs"),
    (text(PRODUCT, outputs=[0, 0]), "2 outputs, and the call has 1"),
    (text(PRODUCT, outputs=[1]), "not all earlier steps"),
    (text(PRODUCT, *(["neg", "float", [i], ""] for i in range(MAX_STEPS))), "4097 steps"),
    (text(["number", "float", [], "9999999999"]), "number 9999999999"),
    (text(["number", "float", [], "-1"]), "number -1"),
    (text(["number", "float", [], "1"]), "2 numbers, and the call has 1"),
    (text(["input", "float", [], "x0"]), "the tensor 'x0'"),
    (text(["product", "float", [], "5"]), "'product' is unknown"),
    (text(["constant", "int", [], "9" * 30]), "out of range"),
    (text(PRODUCT, ["neg", "float", [0, 0], ""]), "2 arguments"),
    (text(PRODUCT, ["and", "float", [0, 0], ""]), "cannot make float"),
    (text(PRODUCT, ["where", "float", [0, 0, 0], ""]), "cannot make float"),
    (text(PRODUCT, ["sum", "float", [0, 0], ROW]), "sum has 2 arguments"),
    (reducing("argmax", ROW), "argmax cannot make float"),
    (reducing("mean", ROW, "int"), "mean cannot make int"),
    (reducing("sum", ""), "label ''"),
    (reducing("sum", "7"), "label '7'"),
    (reducing("sum", "[[], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-1, 0], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-1, -1], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-1, -2], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-99, -1], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-1.5], false, 1]"), "sum cannot have the label"),
    (reducing("sum", "[[-1], false, Infinity]"), "sum cannot have the label"),
    (reducing("sum", "[[-1], false, 2]"), "sum cannot have the label"),
    (reducing("max", "[[-2, -1], false, 1]"), "max cannot have the label"),
    (reducing("largest", "[[-1], false, -1]"), "largest cannot have the label"),
    (reducing("largest", "[[-1], false, 129]"), "k=129"),
    (reducing("sum", "[[-3], false, 1]"), "over the batch"),
    (text(PRODUCT, ["sum", "float", [0], ROW], ["div", "float", [0, 1], ""]), "as softmax does"),
    # None of a file's text may become source.
    (text(["print('text')", "float", [], ""]), "unknown"),
    (text(["constant", "float", [], "1) + print('text'"]), "could not convert"),
    (text(["number", "float", [], "0] + x[0"]), "invalid literal"),
    (text(["input", "tl.float32", [], "product"]), "the kind 'tl.float32'"),
    (text(["neg", "float", ["0; y"], ""]), "not all earlier steps"),
]


@pytest.mark.parametrize(("formula", "cause"), DAMAGED, ids=[cause for _, cause in DAMAGED])
def test_a_damaged_formula(formula, cause, launches):
    for grad in False, True:
        with pytest.raises(ValueError, match=f"epilogue: .*formula.*{cause}"):
            as_exported(formula, randn(4, 4, grad=grad))
    assert not launches


def test_an_unknown_dtype():
    with pytest.raises(ValueError, match="unknown dtype 'float7'"):
        as_exported(text(PRODUCT), randn(4, 4), dtypes=["float7"])


def test_a_function_that_never_ends(monkeypatch):
    def function(p):
        while True:
            p = F.softplus(p)

    monkeypatch.setattr("tritongemm.formulas.tracing.graphs.MAX_STEPS", 100)
    with pytest.raises(NotImplementedError, match="more than 100 steps"):
        epilogue(function)(randn(4, 4), randn(4, 4))


def test_more_constants_than_a_kernel_has_parameters():
    def function(p):
        for position in range(600):
            p = p + position
        return p

    a = randn(4, 4, dtype=torch.float64)
    assert_close(epilogue(function)(a, a), function(a @ a))


def test_activations_as_earlier_programs_hold_them():
    formula = text(
        PRODUCT,
        ["rough_sigmoid", "float", [0], ""],
        ["mul", "float", [0, 1], ""],
        ["rough_normal_cdf", "float", [2], ""],
        ["mul", "float", [2, 3], ""],
    )
    a = randn(4, 4, grad=True)
    results = as_exported(formula, a)[0], F.gelu(F.silu(a @ a))
    assert_close(*((y, torch.autograd.grad(y.sum(), a)) for y in results))
