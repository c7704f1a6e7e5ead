"""`linear_cross_entropy` against torch's two steps in float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.ops.loss_reference import assert_as_good_as_torch, draw, in_torch, step
from tests.reference import DEVICE, DTYPES, Guarded, randn
from tritongemm import linear_cross_entropy
from tritongemm.loss import chunks

F16, BF16, F32, F64 = DTYPES


@pytest.fixture(params=["one chunk", "many chunks"])
def chunking(request, monkeypatch):
    if request.param == "many chunks":
        in_eights(monkeypatch.setattr)


def in_eights(setattr):
    divide = chunks.divide

    def small(head, wanted):
        count = max(math.ceil(len(head.input) / 8), 1)
        return divide(head, wanted)._replace(size=8, count=count)

    setattr(chunks, "divide", small)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype, chunking, launches):
    input, weight, target = draw(2, 9, vocabulary=41, dtype=dtype)
    target[0, :3], target[1, 2:] = -100, 7
    assert_as_good_as_torch(input, weight, target)
    assert ("normalise" if dtype == BF16 else "softmax") in launches
    assert len({"general", "persistent", "thin", "split_in_loop"} & set(launches)) > 0


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum", "ignore_index": 7},
        {"softcap": 2.5},
        {"label_smoothing": 0.2, "softcap": 3},
        {"label_smoothing": 1, "reduction": "none"},
    ],
    ids=str,
)
def test_options(options, dtype, monkeypatch):
    in_eights(monkeypatch.setattr)
    input, weight, target = draw(12, vocabulary=37, dtype=dtype)
    target[:2] = options.get("ignore_index", -100)
    assert_as_good_as_torch(input, weight, target, randn(37, dtype=dtype), **options)


def test_soft_cap_with_a_factored_gradient(monkeypatch):
    in_eights(monkeypatch.setattr)
    assert_as_good_as_torch(*draw(12, vocabulary=37), softcap=2.5)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_gradient_for_each_token(dtype, chunking):
    input, weight, target = draw(3, 4, dtype=dtype)
    grad = randn(4, 3).T * 100
    assert_as_good_as_torch(input, weight, target, reduction="none", grad=grad)
    for x in step(linear_cross_entropy, input, weight, target, reduction="none", grad=0 * grad)[1:]:
        assert not x.any()


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_one_tokens_gradient_cannot_spoil_anothers(dtype):
    input, weight, target = draw(4, vocabulary=24, width=8, dtype=dtype)
    target[3] = -100
    for token, bad in (0, math.inf), (0, math.nan), (0, 1e30), (3, -math.inf):
        grad = randn(4)
        grad[token] = bad
        ours, theirs = (
            step(x, input, weight, target, reduction="none", grad=grad)[1:]
            for x in (linear_cross_entropy, in_torch)
        )
        if token == 0:  # An ignored token spoils nothing at all.
            assert ours[0][0].isfinite().all() == theirs[0][0].isfinite().all()
            ours, theirs = ours[0][1:], theirs[0][1:]
        assert_close(ours, theirs, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ignored_tokens_get_zeros_from_an_infinite_gradient(reduction):
    input, weight, target = draw(4, vocabulary=24, width=8, dtype=F32)
    options = {"reduction": reduction, "grad": torch.tensor(math.inf, device=input.device)}
    for ignored in 2, 4:
        target[:ignored] = -100
        ours, theirs = (
            step(x, input, weight, target, **options)[1:] for x in (linear_cross_entropy, in_torch)
        )
        assert_close([x == 0 for x in ours], [x == 0 for x in theirs])


def test_float16_gradients_of_tokens_that_are_all_beyond_its_range():
    input, weight, target = draw(4, vocabulary=24, width=8, dtype=F16, spread=0.01)
    options = {"reduction": "none", "grad": 1e5 * (2 + randn(4).tanh()), "frozen": ["weight"]}
    _, ours = step(linear_cross_entropy, input, weight, target, **options)
    _, exact = step(in_torch, input.double(), weight.double(), target, **options)
    assert (ours - exact).norm() < 2**-10 * exact.norm()


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "ignore_index": 7}, {"reduction": "sum", "label_smoothing": 0.2}],
    ids=str,
)
def test_class_weights(options, launches):
    input, weight, target = draw(2, 3, vocabulary=24, width=8)
    target[0, 0], factors = options.get("ignore_index", -100), randn(24).abs()
    assert_as_good_as_torch(input, weight, target, class_weights=factors, **options)
    assert bool({"normalise", "softmax"} & set(launches)) != ("label_smoothing" in options)


@pytest.mark.parametrize("classes", [(5,), (5, 2)])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_all_that_torchs_namesake_takes(classes, has_probabilities, launches):
    input, weight, bias = randn(3, 8), randn(*classes, 8), randn(*classes)
    logits = F.linear(input, weight.flatten(0, -2), bias.flatten()).view(3, *classes)
    target = randn(3, *classes).softmax(1)
    target = target if has_probabilities else target.argmax(1)
    chunking = getattr(torch.nn, "LinearCrossEntropyOptions", lambda: None)()
    for reduction in "mean", "none":
        options = {"weight": randn(5).abs(), "reduction": reduction}
        result = linear_cross_entropy(
            input, weight, target, linear_bias=bias, ignore_index=None, options=chunking, **options
        )
        assert_close(result, F.cross_entropy(logits, target, **options), rtol=1e-5, atol=1e-5)
    assert launches


@pytest.mark.parametrize("frozen", [("weight", "bias"), ("input", "bias"), ("input", "weight")])
def test_frozen(frozen, chunking):
    assert_as_good_as_torch(*draw(12), randn(40, dtype=BF16), frozen=frozen)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_evaluation_has_the_bits_of_training_and_one_product(dtype, launches):
    input, weight, target = draw(9, dtype=dtype)
    with torch.no_grad():
        loss = linear_cross_entropy(input, weight.requires_grad_(), target)
    assert launches[-1] in ("normalise", "softmax")
    assert torch.equal(loss, step(linear_cross_entropy, input, weight, target)[0])


def test_tied_weights():
    def tied(function, _, weight, target, **options):
        return function(weight[target.roll(1)], weight, target, **options)

    input, weight, target = draw(12, vocabulary=40, dtype=F64)
    ours, theirs = (
        step(partial(tied, x), input, weight, target, frozen=["input"])
        for x in (linear_cross_entropy, in_torch)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    ("leading", "vocabulary", "width"),
    [((), 24, 8), ((2, 1, 3), 257, 8), ((5,), 1, 8), ((5,), 2, 13)],
)
def test_shapes(leading, vocabulary, width, dtype):
    input, weight, target = draw(*leading, vocabulary=vocabulary, width=width, dtype=dtype)
    assert_as_good_as_torch(input, weight, target, reduction="none")


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rows_longer_than_one_step_of_a_kernel(dtype):
    tensors = *draw(2, vocabulary=4104, width=8, dtype=dtype), randn(4104, dtype=dtype)
    assert_as_good_as_torch(*tensors, frozen=["input", "weight"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (3, 0)])
def test_empty(tokens, width, reduction):
    arguments = randn(tokens, width), randn(5, width), torch.arange(tokens, device=DEVICE), randn(5)
    ours, theirs = (
        step(x, *arguments, reduction=reduction) for x in (linear_cross_entropy, in_torch)
    )
    assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("mean", BF16), ("mean", F32), ("sum", F32), ("none", BF16)]
)
def test_every_token_ignored(reduction, dtype, chunking):
    input, weight, target = draw(9, vocabulary=24, dtype=dtype)
    ours, theirs = (
        step(x, input, weight, torch.full_like(target, -100), reduction=reduction)
        for x in (linear_cross_entropy, in_torch)
    )
    assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"shift": 1}, {"step": 2}], ids=str)
def test_views_among_nans(layout, chunking):
    input, weight = Guarded(11, 16, dtype=BF16, **layout), Guarded(40, 16, dtype=BF16, **layout)
    target, bias = torch.randint(40, (22,), device=DEVICE).int(), randn(80, dtype=BF16)
    assert_as_good_as_torch(input.tensor, weight.tensor, target[::2], bias[::2], frozen=["bias"])
    input.assert_intact()
    weight.assert_intact()


@pytest.mark.parametrize("spread", [0.01, 200])
def test_logits_of_any_size(spread, chunking):
    """The large ones would overflow if the target's logit were the only shift."""
    assert_as_good_as_torch(*draw(12, vocabulary=260, spread=spread))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(128, BF16), (201, BF16), (201, F32)])
def test_logits_far_below_zero_and_masked_classes(vocabulary, dtype, chunking):
    input, weight, target = draw(9, vocabulary=vocabulary, dtype=dtype)
    bias = torch.full_like(weight[:, 0], -256)
    bias[: vocabulary - 50] = -math.inf
    target = vocabulary - 1 - target % 50
    assert_as_good_as_torch(input, weight, target, bias, frozen=["bias"])


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_nan_and_infinity_reach_only_their_own_losses(dtype):
    input, weight, _ = draw(4, vocabulary=24, dtype=dtype)
    target, bias = torch.tensor([0, 1, 2, -100], device=DEVICE), torch.zeros_like(weight[:, 0])
    input[0, 0] = input[3, 0] = math.nan
    bias[1] = -math.inf
    ours, theirs = (
        x(input, weight, target, linear_bias=bias, reduction="none")
        for x in (linear_cross_entropy, in_torch)
    )
    assert_close(ours, theirs, rtol=0.02, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "gap", "scale"), [(BF16, 60, 1), (F16, 18, 2**15)])
def test_small_gradients_survive(dtype, gap, scale, chunking):
    """Every class but the target is e^gap times less likely. float16 needs its scaled loss."""
    input, weight = (torch.zeros(rows, 8, dtype=dtype, device=DEVICE) for rows in (16, 24))
    input[:, 0], weight[0, 0] = 1, gap
    target = torch.zeros(16, dtype=torch.int64, device=DEVICE)
    grad = torch.tensor(scale, device=DEVICE)
    *_, grad_weight = step(linear_cross_entropy, input, weight, target, grad=grad)
    expected = torch.full((23,), scale * math.exp(-gap), device=DEVICE)
    assert_close(grad_weight[1:, 0].float(), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_weights_gradient_is_summed_in_float32(dtype, monkeypatch):
    """The first and last chunks cancel, and a 16-bit sum would lose the one between them."""
    in_eights(monkeypatch.setattr)
    input, weight = (torch.zeros(rows, 8, dtype=dtype, device=DEVICE) for rows in (24, 8))
    input[:8], input[8:16], input[16:] = 4096, 1, -4096
    target = torch.zeros(24, dtype=torch.int64, device=DEVICE)
    *_, grad_weight = step(linear_cross_entropy, input, weight, target, reduction="sum")
    assert_close(grad_weight[:, 0].tolist(), [-7.0] + [1.0] * 7, rtol=0, atol=0.01)
