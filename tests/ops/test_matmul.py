"""`matmul` has torch's semantics."""

import random
import warnings
from functools import partial

import pytest
import torch

import tritongemm
from tests.reference import DEVICE, DTYPES, Guarded, assert_right, ones, randn
from tritongemm import matmul

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        ((8,), (8,)),
        ((8,), (8, 5)),
        ((5, 8), (8,)),
        ((8,), (3, 8, 5)),
        ((2, 3, 5, 8), (8,)),
        ((3, 5, 8), (8, 2)),
        ((5, 8), (3, 8, 2)),
        ((5, 1, 4, 8), (3, 8, 2)),
        ((1, 1), (1, 1)),
        ((100, 101), (101, 99)),
    ],
    ids=str,
)
def test_shapes(shapes, dtype, launches):
    a, b = (randn(*shape, dtype=dtype) for shape in shapes)
    result = matmul(a, b)
    assert_right(result, a, b)
    assert result.dtype == dtype
    assert result.is_contiguous()
    assert launches


@pytest.mark.parametrize("seed", range(24))
def test_random_batches_and_layouts(seed):
    draw = random.Random(seed)

    def scrambled(*shape):
        order = draw.sample(range(len(shape)), len(shape))
        stored = randn(*(shape[dim] + draw.choice([0, 0, 3]) for dim in order), dtype=BF16)
        return stored.movedim(list(range(len(shape))), order)[tuple(map(slice, shape))]

    batch = [draw.randint(1, 2) for _ in range(draw.randint(0, 3))]
    m, n, k = (draw.choice([1, 3, 8, 17]) for _ in range(3))
    a, b = (
        scrambled(*[draw.choice([1, s]) for s in batch[draw.randint(0, len(batch)) :]], *matrix)
        for matrix in ((m, k), (k, n))
    )
    assert_right(matmul(a, b, out=scrambled(*(a @ b).shape).fill_(torch.nan)), a, b)


def test_a_batch_that_shares_its_weight_is_one_product():
    weight = randn(16, 8)
    assert "Plan(12×8×16 " in repr(tritongemm.plan(randn(3, 4, 16), weight))
    assert "Plan(3×8×16 " in repr(tritongemm.plan(randn(3, 4, 16)[:, -1:], weight))


@pytest.mark.parametrize(
    "shapes",
    [((0, 8), (8, 4)), ((4, 8), (8, 0)), ((4, 0), (0, 4)), ((0, 4, 8), (8, 2)), ((0,), (0,))],
    ids=str,
)
def test_empty(shapes):
    a, b = (randn(*shape) for shape in shapes)
    assert torch.equal(matmul(a, b), a @ b)
    assert torch.equal(matmul(a, b, out=torch.full_like(a @ b, torch.nan)), a @ b)


def test_every_candidate_takes_an_empty_result():
    a, b = randn(0, 256, dtype=torch.float64), randn(256, 8, dtype=torch.float64)
    for config in tritongemm.plan(a, b).candidates:
        assert tritongemm.plan(a, b, config=config)(a, b).shape == (0, 8)


def test_gradient_of_an_empty_batch_has_no_tma_config():
    a, b = randn(0, 768, dtype=BF16).T, randn(0, 3072, dtype=BF16)
    assert {config.kernel for config in tritongemm.plan(a, b).candidates} == {"general"}


def test_zeros_that_have_no_storage():
    x = randn(4, 4, grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros.data_ptr() == 0
    assert not matmul(zeros, randn(4, 4)).any()


def test_negative_bit_view():
    a, b = torch.complex(randn(8, 8), randn(8, 8)).conj().imag, randn(8, 8)
    assert a.is_neg()
    assert_right(matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_out_dtype(dtype):
    a, b = randn(40, 64, dtype=dtype), randn(64, 24, dtype=dtype)
    result = matmul(a, b, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_right(result, a, b)


def test_float32_is_tf32_only_on_request(request):
    a, b = torch.eye(16, device=DEVICE), torch.full((16, 16), 2049.0, device=DEVICE)
    assert (matmul(a, b) == 2049).all()
    assert (matmul(a, b, precision="tf32") != 2049).all()
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    assert (matmul(a, b) != 2049).all()
    assert (matmul(a, b, precision="ieee") == 2049).all()


@pytest.mark.parametrize(
    "shape", [(2, 64), (256, 48)] if DEVICE == "cpu" else [(1, 4096), (512, 512)]
)
def test_long_float32_sums_are_as_good_as_torchs(shape):
    a, b = randn(shape[0], 2048), randn(2048, shape[1])
    assert_right(matmul(a, b), a, b)


def test_infinity_and_nan_reach_only_their_own_row():
    a, b = ones(20, 20), ones(20, 20)
    a[3, 19], a[5, 0] = torch.inf, torch.nan
    torch.testing.assert_close(matmul(a, b), a @ b, equal_nan=True)


class TestOut:
    def test_misaligned_right_after_aligned(self):
        a, b = randn(64, 64, dtype=BF16), randn(64, 64, dtype=BF16)
        buffer = torch.full((64 * 64 + 1,), torch.nan, dtype=BF16, device=DEVICE)
        for out in buffer[:-1].view(64, 64), buffer[1:].view(64, 64):
            assert matmul(a, b, out=out) is out
            assert_right(out, a, b)

    def test_ragged_view(self):
        a, b = Guarded(100, 101, dtype=BF16).tensor, Guarded(101, 99, dtype=BF16).tensor
        out = Guarded(100, 99, dtype=BF16, shift=3, fill=False)
        assert_right(matmul(a, b, out=out.tensor), a, b)
        out.assert_intact()

    def test_is_resized_as_torch_does(self):
        a, b = randn(4, 8), randn(8, 2)
        with warnings.catch_warnings(action="error"):
            assert_right(matmul(a, b, out=randn(0)), a, b)
        with pytest.warns(UserWarning, match=r"resized from \(3,\) to \(4, 2\)"):
            assert_right(matmul(a, b, out=randn(3)), a, b)

    @pytest.mark.parametrize("start", [0, 100, 200, 300])
    def test_may_overlap_an_operand(self, start):
        buffer = randn(500, 200, dtype=BF16)
        a, b, out = buffer[:200], buffer[200:400], buffer[start : start + 200]
        before = a.clone(), b.clone()
        assert_right(matmul(a, b, out=out), *before)

    def test_autograd_notices_the_write(self):
        x, out = randn(4, 4, grad=True), randn(4, 4)
        loss = (x * out).sum()
        matmul(randn(4, 4), randn(4, 4), out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


BAD_CALLS = [
    (
        RuntimeError,
        r"\(4, 8\) by \(9, 2\): the inner sizes 8 and 9",
        lambda: {"other": randn(9, 2)},
    ),
    (
        RuntimeError,
        "batch sizes 2 and 3",
        lambda: {"input": randn(2, 4, 8), "other": randn(3, 8, 2)},
    ),
    (RuntimeError, "float32 and torch.float64", lambda: {"other": randn(8, 2).double()}),
    (RuntimeError, r"\(\) by \(8, 2\).*at least 1-D", lambda: {"input": randn()}),
    (RuntimeError, "same device.*meta", lambda: {"other": randn(8, 2).to("meta")}),
    (RuntimeError, "automatic differentiation", lambda: {"input": randn(4, 8, grad=True)}),
    (RuntimeError, "out_dtype.*torch.float16", lambda: {"out_dtype": torch.float16}),
    (RuntimeError, "dtype torch.float32.*float64", lambda: {"out": randn(4, 2).double()}),
    (RuntimeError, "expected out to be on .* meta", lambda: {"out": randn(4, 2).to("meta")}),
    (RuntimeError, r"share memory.*\(0, 1\)", lambda: {"out": randn(1, 2).expand(4, 2)}),
    (RuntimeError, "share memory", lambda: {"out": randn(5).as_strided((4, 2), (1, 1))}),
    (TypeError, "Tensor, not list", lambda: {"input": [[1.0]]}),
    (TypeError, "Tensor, not NoneType", lambda: {"other": None}),
    (TypeError, "Tensor, not int", lambda: {"out": 3}),
    (TypeError, "out_dtype.*'float32'", lambda: {"out_dtype": "float32"}),
    (ValueError, "precision.*'ieee', 'bf16x6', .*'tf32'.*'fast'", lambda: {"precision": "fast"}),
]


@pytest.mark.parametrize(("error", "message", "change"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_calls(error, message, change, launches):
    good = {"input": randn(4, 8), "other": randn(8, 2), "out": randn(4, 2)}
    before = matmul(**good).clone()
    launches.clear()
    with pytest.raises(error, match=f"matmul: .*{message}"):
        matmul(**good | change())
    assert not launches
    assert torch.equal(good["out"], before)


NO_KERNEL = {
    "torch.complex128": lambda x: torch.complex(x, x).cdouble(),
    "sparse": lambda x: x.to_sparse(),
}


@pytest.mark.parametrize("cause", NO_KERNEL)
@pytest.mark.parametrize("grad", [False, True])
def test_what_has_no_kernel_goes_to_torch_unless_strict(cause, grad, launches):
    a = NO_KERNEL[cause](randn(4, 4, grad=grad))
    b = randn(4, 4).to(a.dtype)
    with pytest.raises(RuntimeError, match=f"no kernel for {cause}.*strict=True"):
        matmul(a, b)
    with tritongemm.options(strict=False):
        assert torch.equal(matmul(a, b), a @ b)
    assert not launches
