"""What only the one product can do: a formula together with groups, scales or a second weight."""

import json

import pytest
import torch
from torch.testing import assert_close

from tests.reference import DEVICE, randn, spread_groups
from tests.weights.making import weight
from tritongemm.dispatch import routing, serializing
from tritongemm.dispatch.description import SECOND_PRODUCT, Quantization
from tritongemm.dispatch.product import Product, call_of
from tritongemm.formulas.expression import apply, formula, tensor
from tritongemm.formulas.reductions import PRODUCT

F32, BF16 = torch.float32, torch.bfloat16
BENT = formula(apply("tanh", tensor(PRODUCT)) * tensor("x")).text
PAIRED = formula(apply("maximum", tensor(PRODUCT), tensor(SECOND_PRODUCT)) * tensor("x")).text


def run(text, dtype=F32, **named):
    return routing.run(call_of(Product("test", dtypes=(dtype,), formula=text), named))


def assert_same_with_gradients(result, expected, leaves, **tolerances):
    found, wanted = (torch.autograd.grad(x.square().sum(), leaves) for x in (result, expected))
    assert_close((result, found), (expected, wanted), **tolerances)


def test_a_formula_with_groups(launches):
    a, b, x = randn(9, 8, grad=True), randn(2, 8, 5, grad=True), randn(5, grad=True)
    ends = torch.tensor([4, 9], device=DEVICE)
    result = run(BENT, a=a, b=b, offsets=ends, x=x)
    assert len(launches) == 1
    expected = torch.matmul(*spread_groups(a, b, ends)).tanh() * x
    assert_same_with_gradients(result, expected, (a, b, x))


def test_a_formula_with_scales(launches):
    a, b = (torch.randint(-9, 9, (16, 16), dtype=torch.int8, device=DEVICE) for _ in range(2))
    scale_a, scale_b, bias, x = randn(16, 1) / 99, randn(1, 16), randn(16), randn(16, 16)
    result = run(BENT, a=a, b=b.T, bias=bias, scale_a=scale_a, scale_b=scale_b, x=x)
    assert len(launches) == 1
    assert_close(result, (a.float() @ b.T.float() * scale_a * scale_b + bias).tanh() * x)


def test_a_formula_with_a_second_weight(launches):
    a, b, second = randn(9, 8, grad=True), randn(8, 16), randn(8, 16, grad=True)
    result = run(PAIRED, a=a, b=b, second_b=second, x=(x := randn(16)))
    assert len(launches) == 1
    expected = torch.maximum(a @ b, a @ second) * x
    assert_same_with_gradients(result, expected, (a, second), rtol=1e-4, atol=1e-4)


def test_a_formula_with_a_pair_of_quantised_weights(launches):
    a, b, second, x = randn(3, 128, dtype=BF16), weight(16, 128), weight(16, 128), randn(16)
    result = run(PAIRED, a=a, b=b.T, second_b=second.T, x=x)
    assert launches == ["packed"]
    products = (a.float() @ w.dequantize().float().T for w in (b, second))
    assert_close(result, torch.maximum(*products) * x, rtol=1e-4, atol=1e-4)


def test_its_text_gives_the_same_product():
    scheme = weight(16, 128, format="nf4")._kind.scheme._replace(table=(0.5,) * 16)
    quantization = Quantization(scheme, transposed=True, quantizes_input=False)
    product = Product("test", ("x",), (BF16,), formula=BENT, saves=True, quantization=quantization)
    assert serializing.product_of(serializing.text(*product)) == product


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "from a newer tritongemm"),
        ({"unheard_of": 1}, "unheard_of"),
        ({"precision": {}}, "cannot read a product"),
        ({"dtypes": ["float7"]}, "unknown dtype"),
        ({"others": ["y"]}, "reads the tensor 'x'"),
        ({"others": ["x", "y"]}, "names .* and has 1"),
        ({"activation": "relu"}, "cannot go with"),
    ],
)
def test_a_damaged_description(change, message):
    fields = json.loads(serializing.text(*Product("test", ("x",), (F32,), formula=BENT)))
    a = randn(4, 4)
    with pytest.raises(ValueError, match=message):
        torch.ops.tritongemm.product(a, a, None, [a], [], json.dumps(fields | change))
