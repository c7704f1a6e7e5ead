"""`quantize`, and `QuantizedWeight` as a tensor."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.reference import DEVICE
from tests.weights.making import BF16, FORMATS, FP16, dense, shuffled, weight
from tritongemm import QuantizedWeight, quantize
from tritongemm.quantized.weight import plain_of
from tritongemm.weights import packing, saving

KINDS = [{"format": name} for name in FORMATS] + [{"format": "fp8", "activations": "fp8"}]


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_value_goes_to_the_nearest_level(format, dtype):
    source = dense(2, 9, 256, dtype=dtype)
    source[0, 0], source[0, 1], source[1, 0, :128] = 0, source[0, 1].abs(), -0.25
    w = quantize(source, format)
    assert (w.shape, w.dtype, w.device) == (source.shape, dtype, source.device)
    plain = plain_of(w)
    zeros = 0 if plain.zeros is None else plain.zeros[..., None]
    levels = (plain.values().nan_to_num() - zeros) * plain.float_scales()[..., None]
    groups = source.float().unflatten(-1, (-1, w.group_size))
    least = (groups[..., None] - levels[..., None, :]).abs().amin(-1).flatten(-2)
    error = (w.dequantize(torch.float32) - source).abs()
    assert (error <= least + 1e-6 * source.float().abs()).all()
    usual = {"int8": 0.02, "fp8": 0.03}.get(format, 0.15)
    assert error.norm() < usual * source.float().norm()


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4", "nf4"])
@pytest.mark.parametrize("k", [256, 1152])
def test_four_bits_take_little_memory(format, k):
    w = weight(64, k, format=format)
    held = [x.untyped_storage().nbytes() for x in vars(w).values() if isinstance(x, torch.Tensor)]
    assert w.nbytes == sum(held) <= 0.29 * 2 * w.numel()


def test_any_strides_and_a_parameter():
    source = nn.Parameter(dense(128, 256))
    w = quantize(source.T[::2], "int4")
    assert w.dequantize().equal(quantize(source.T[::2].contiguous(), "int4").dequantize())
    assert not w.requires_grad


def with_value(value, dtype=BF16):
    source = dense(4, 128, dtype=dtype)
    source[2, 5] = value
    return source


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(dense(4, 128), "int3"), "must be one of.*'int3'"),
        (lambda: quantize(dense(4, 192), "int4"), r"groups of 128 do not divide.*\(4, 192\)"),
        (lambda: quantize(dense(4, 128), "int4", group_size=8), "multiple of 16"),
        (lambda: quantize(dense(4, 128), "int4", group_size=0), "multiple of 16"),
        (lambda: quantize(dense(4, 128), "mxfp4", group_size=64), "groups of 32"),
        (lambda: quantize(dense(128), "int4"), "2-D or 3-D"),
        (lambda: quantize(dense(0, 128), "int4"), "not empty"),
        (lambda: quantize(dense(4, 128).int(), "int4"), "torch.int32"),
        (lambda: quantize(with_value(torch.nan), "nf4"), "NaN"),
        (lambda: quantize(with_value(-torch.inf), "fp8"), "infinity"),
        (lambda: quantize(with_value(65000, FP16), "int8"), "overflow"),
        (lambda: quantize(dense(4, 128), "int4", activations="fp8"), 'needs the format "fp8"'),
        (lambda: quantize(dense(4, 128), "fp8", activations="int8"), "'int8'"),
        (lambda: quantize(weight(4, 128), "int8"), "quantised already"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=f"quantize: .*{message}"):
        call()


def through_a_file(x, **options):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assert_same(copied, w):
    assert type(copied) is QuantizedWeight
    assert repr(copied) == repr(w)
    assert copied.dequantize().equal(w.dequantize())
    assert copied._words.data_ptr() != w._words.data_ptr()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_copies(kind):
    for w in weight(9, 128, **kind), weight(2, 9, 128, dtype=FP16, **kind).mT:
        for copied in w.clone(), copy.deepcopy(w), pickle.loads(pickle.dumps(w)), through_a_file(w):
            assert_same(copied, w)


def test_copies_of_unusual_weights():
    for w in shuffled(8, 128), weight(3, 37, group_size=-1), weight(1, 128, dtype=torch.float32):
        assert_same(through_a_file(w), w)


def layer_with(w):
    layer = nn.Linear(*w.shape[::-1], device=DEVICE, dtype=BF16)
    layer.weight = nn.Parameter(w, requires_grad=False)
    return layer


def test_in_a_module():
    layer, other = layer_with(weight(8, 128)), layer_with(weight(8, 128))
    other.load_state_dict(through_a_file(layer.state_dict()))
    assert_same(other.weight, layer.weight)
    fresh = nn.Linear(128, 8, device="meta").requires_grad_(False)
    fresh.load_state_dict(through_a_file(layer.state_dict()), assign=True)
    for copied in fresh, copy.deepcopy(layer), through_a_file(layer, weights_only=False):
        assert isinstance(copied.weight, nn.Parameter)
        assert_same(copied.weight, layer.weight)


def test_it_moves():
    w = weight(8, 128)
    layer = layer_with(w.clone()).cpu().half()
    assert (layer.weight.dtype, layer.weight._words.device.type) == (FP16, "cpu")
    assert layer.to(DEVICE).weight.dequantize().equal(w.dequantize(FP16))
    assert layer.to("meta").weight._scales.is_meta
    assert through_a_file(w, map_location="cpu")._words.is_cpu


def test_a_state_that_is_quantised_otherwise_is_refused():
    layer = layer_with(weight(8, 128))
    before = layer.weight.dequantize()
    for other in weight(8, 128, group_size=64), weight(8, 128, format="nf4"), dense(8, 128):
        with pytest.raises(RuntimeError, match="not quantised alike"):
            layer.load_state_dict(layer.state_dict() | {"weight": other})
    assert layer.weight.dequantize().equal(before)


def test_its_data_can_be_only_another_one():
    layer, other = layer_with(weight(8, 128)), weight(8, 128, format="nf4", dtype=FP16)
    layer.weight.data = other.clone()
    assert_same(layer.weight, other)
    with pytest.raises(RuntimeError, match="replace the parameter"):
        layer.weight.data = dense(8, 128)
    with pytest.raises(RuntimeError, match="replace the parameter"):
        layer.bias.data = other
    assert_same(layer.weight, other)


def test_it_is_shared_between_processes():
    layer = layer_with(weight(8, 128)).cpu()
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared()


def test_a_change_of_dtype_is_a_copy():
    w = weight(8, 128)
    before = w.dequantize()
    w.half().copy_(weight(8, 128))
    assert w.dequantize().equal(before)


def test_autocast_does_not_change_the_rounding():
    source = dense(8, 128, dtype=FP16)
    for format in FORMATS:
        with torch.autocast(DEVICE, BF16):
            w = quantize(source, format)
        assert_same(w, quantize(source, format))


def test_it_is_dequantised_in_blocks(monkeypatch):
    w = weight(2, 21, 64, format="nvfp4")
    monkeypatch.setattr(packing, "VALUES_AT_ONCE", 1)
    assert w.dequantize().equal(plain_of(w).dequantize(BF16))


def test_a_newer_file_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "VERSION", 2)
        saved = pickle.dumps(weight(8, 128))
    with pytest.raises(ValueError, match="version 2"):
        pickle.loads(saved)


def test_other_operators_read_it_and_none_writes():
    w = weight(8, 128)
    assert (w * 2).equal(w.dequantize() * 2)
    assert torch.einsum("nk->n", w).equal(torch.einsum("nk->n", w.dequantize()))
    assert torch.cat([w, w]).equal(w.dequantize().repeat(2, 1))
    for write in w.zero_, lambda: w.data.add_(1), lambda: w[0].zero_(), lambda: w.__setitem__(0, 1):
        with pytest.raises(RuntimeError, match=r"dequantize\(\)"):
            write()
