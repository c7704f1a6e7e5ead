"""`QuantizedWeight.from_checkpoint`: each layout, the spellings of its config, and bad input."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.checkpoints import packing
from tests.checkpoints.packing import (
    FP8,
    awq,
    dividing_fp8,
    fp8,
    gptq,
    mxfp4,
    nf4,
    nvfp4,
    pack_quantized,
)
from tests.reference import DEVICE, assert_right, randn
from tritongemm import QuantizedWeight

N, K = 24, 128
LAYER = "model.layers.3.mlp.down_proj"
LAYOUTS = {
    "gptq": gptq,
    "gptq-v2": partial(gptq, v2=True),
    "gptq-act-order": partial(gptq, desc_act=True),
    "gptq-8-bits": partial(gptq, bits=8),
    "awq": awq,
    "pack-quantized": pack_quantized,
    "pack-quantized-act-order": partial(pack_quantized, actorder="group"),
    "pack-quantized-static-order": partial(pack_quantized, actorder="weight"),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "nf4": nf4,
    "fp8": fp8,
    "auto-round": packing.auto_round,
    "auto-round-own-zeros": partial(packing.auto_round, packing="auto_round", bits=8),
    "auto-round-awq": partial(packing.auto_round, packing="auto_round:auto_awq"),
    "fbgemm": packing.fp8_by_row,
    "modelopt-rows": partial(packing.fp8_by_row, writer="modelopt"),
    "modelopt-blocks": packing.modelopt_fp8_blocks,
}


def values(tensors, config):
    return QuantizedWeight.from_checkpoint(tensors, config).dequantize(torch.float32).cpu()


def named(tensors):
    return {f"{LAYER}.{part}": x for part, x in tensors.items()}


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_product(layout, launches):
    tensors, config, expected = LAYOUTS[layout](N, K)
    tensors = {part: x.to(DEVICE) for part, x in tensors.items()}
    before = copy.deepcopy((tensors, config))
    assert values(tensors, config).equal(expected)
    assert values(named(tensors), config).equal(expected)

    weight = QuantizedWeight.from_checkpoint(tensors, config)
    x = randn(5, K, dtype=weight.dtype)
    assert_right(F.linear(x, weight), x, expected.to(x).T)
    assert launches
    assert config == before[1]
    assert all(tensors[part].double().equal(x.double()) for part, x in before[0].items())


def test_auto_rounds_settings_for_a_layer():
    tensors, config, expected = packing.auto_round(N, K)
    for key in LAYER, r".*mlp\.down_proj.*":
        extra = {".*up_proj.*": {"bits": 2}, key: {"bits": 4, "group_size": None}}
        assert values(named(tensors), config | {"bits": 8, "extra_config": extra}).equal(expected)
    with pytest.raises(ValueError, match="give the tensors' whole names"):
        values(tensors, config | {"extra_config": extra})


def test_modelopts_partial_blocks():
    tensors, config, expected = packing.modelopt_fp8_blocks(136, 272)
    assert values(tensors, config).equal(expected)
    tensors["weight_scale"] = tensors["weight_scale"].transpose(0, 2)
    with pytest.raises(ValueError, match=r"weight_scale has the shape \(3, 1, 2, 1\)"):
        values(tensors, config)


def test_the_dtype_is_that_of_16_bit_scales():
    assert QuantizedWeight.from_checkpoint(*gptq(N, K)[:2]).dtype == torch.float16
    assert QuantizedWeight.from_checkpoint(*fp8(N, K)[:2]).dtype == torch.bfloat16


def test_words_worked_out_by_hand():
    word, ones = torch.tensor(0x76543210, dtype=torch.int32), torch.ones(1, 8, dtype=torch.float16)
    config = {"bits": 4, "group_size": -1}
    tensors = {"qweight": word.expand(2, 8), "qzeros": word.view(1, 1), "scales": ones}
    expected = torch.arange(16) % 8 - torch.arange(1, 9)[:, None]
    assert values(tensors, config | {"quant_method": "gptq"}).equal(expected.float())
    tensors |= {"qweight": word.expand(16, 1), "qzeros": 0 * word.view(1, 1)}
    column = values(tensors, config | {"quant_method": "awq"})[:, 0]
    assert column.tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize(
    ("word", "bits", "meta", "zeros"),
    [
        # GPTQModel subtracts from the whole word, whether or not its config says who wrote it.
        (0x88888708 - 0x11111111, 4, None, [8, 0, 7, 8, 8, 8, 8, 8]),
        (0x80070080 - 0x01010101, 8, None, [128, 0, 7, 128]),
        (0x11111108 - 0x11111111, 4, {"quantizer": ["gptqmodel:4.2.5"]}, [8, 0, 1, 1, 1, 1, 1, 1]),
        # AutoGPTQ writes those same bits for 8, 0 and whatever follows, and loads them like this.
        (0xFFFFFFF7, 4, None, [8, 0, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_zero_points_of_gptqs_first_format(word, bits, meta, zeros):
    n = len(zeros)
    tensors = {
        "qweight": torch.zeros(bits // 2, n, dtype=torch.int32),
        "qzeros": torch.tensor([[word]]).int(),
        "scales": torch.ones(1, n),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 16, "meta": meta}
    assert (-values(tensors, config)[:, 0]).tolist() == zeros


@pytest.mark.parametrize("method", ["tensor", "row", "block"])
def test_scales_that_divide(method):
    tensors, config, expected = dividing_fp8(N, K, method)
    assert values(tensors, config).equal(expected)
    assert values(tensors, without(config, "weight_scale_semantics")).equal(expected)
    own_settings = {"weight_scale_method": "row", "weight_block_size": None}
    config |= own_settings | {"dynamic": {"+:.*down_proj": dict(config)}}
    assert values(named(tensors), config).equal(expected)


@pytest.mark.parametrize("shape", [(136, 192), (8, 48), (2, 130, 144)], ids=str)
def test_fp8_with_partial_blocks(shape):
    tensors, config, expected = fp8(*shape)
    assert values(tensors, config).equal(expected)


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_fp8_with_one_scale(part, shape):
    codes = fp8(N, K).tensors["weight"]
    tensors = {"weight": codes, part: torch.full(shape, 0.3), "input_scale": torch.tensor(9.0)}
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert values(tensors, config).equal(codes.float() * 0.3)


@pytest.mark.parametrize("prefix", ["", "gate_up_proj_", "model.layers.0.mlp.experts.down_proj_"])
def test_stacked_experts(prefix):
    tensors, config, expected = mxfp4(3, N, K)
    tensors["bias"] = torch.ones(3, N)
    assert values({prefix + part: x for part, x in tensors.items()}, config).equal(expected)


def test_nf4_without_the_word_weight():
    tensors, config, expected = nf4(N, K)
    assert values({key.removeprefix("weight."): x for key, x in tensors.items()}, config).equal(
        expected
    )


def test_compressed_tensors_divides_by_its_global_scale():
    tensors, _, expected = nvfp4(N, K, global_scale=2.0**-12)
    tensors = {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": torch.tensor([2.0**12]),
    }
    config = packing.compressed_config("nvfp4-pack-quantized", group_size=16)
    assert values(tensors, config).equal(expected)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (awq, {"version": "GEMM", "quant_method": "AWQ"}),
        (awq, {"version": None, "format": "gemm"}),
        (awq, {"bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32}),
        (partial(awq, group=K), {"group_size": -1}),
        (partial(gptq, group=K), {"group_size": -1, "desc_act": True}),
        (gptq, {"checkpoint_format": "GPTQ", "format": "gptq", "dynamic": {"-:.*head": {}}}),
        (gptq, {"bits": 4.0, "group_size": 32.0, "dynamic": None, "is_marlin_format": False}),
        (partial(gptq, v2=True), {"checkpoint_format": None, "format": "gptq_v2"}),
        (partial(gptq, desc_act=True), {"desc_act": False}),
        (pack_quantized, {"sparsity_config": {}, "transform_config": {}}),
        (pack_quantized, {"moe_sparsity_config": {"method": "prune", "num_experts": [4]}}),
        (gptq, {"rotation": None, "adapter": None, "pack_dtype": "int32", "a_later_key": 1}),
        (awq, {"backend": "autoawq", "zero_point": False, "checkpoint_format": "gemm"}),
        (nvfp4, {"quant_method": None, "group_size": 16}),
        (nf4, {"quant_method": None}),
    ],
)
def test_spellings(layout, changes):
    tensors, config, expected = layout(N, K)
    assert values(tensors, config | changes).equal(expected)


def test_gptq_needs_g_idx_only_for_act_order():
    tensors, config, expected = gptq(N, K)
    assert values(without(tensors, "g_idx"), config).equal(expected)


def test_settings_of_a_layers_own_need_its_name():
    tensors, config, expected = gptq(N, K, bits=8)
    config |= {"bits": 4, "dynamic": {"+:.*up_proj": {"bits": 2}, r"+:.*\.3\..*": {"bits": 8}}}
    assert values(named(tensors), config).equal(expected)
    with pytest.raises(ValueError, match="whole names"):
        values(tensors, config)

    tensors, config, expected = pack_quantized(N, K)
    own = config["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]}
    config["config_groups"] = {"a": {"targets": ["Linear"], "weights": {"num_bits": 8}}, "b": own}
    assert values(named(tensors), config).equal(expected)
    with pytest.raises(ValueError, match="whole names"):
        values(tensors, config)


def assert_refused(tensors, config, cause):
    with pytest.raises(ValueError, match=f"^{LAYER}: .*{cause}"):
        QuantizedWeight.from_checkpoint(named(tensors), config)


def test_targets_by_class():
    layers = {"Linear": pack_quantized(N, K), "Embedding": pack_quantized(N, K, group=64)}
    groups = {
        target: layer.config["config_groups"]["group_0"] | {"targets": [target]}
        for target, layer in layers.items()
    }
    config = layers["Linear"].config | {"config_groups": groups}
    for tensors, _, expected in layers.values():
        assert values(tensors, config).equal(expected)
    cause = "fits none of the config_groups: as Linear, weight_scale .*; as Embedding, weight_scale"
    assert_refused(pack_quantized(N, K, group=16).tensors, config, cause)
    groups["Embedding"]["targets"] = ["re:(embed"]
    assert_refused(tensors, config, "in the config's `config_groups` is not a regular expression")


def test_two_classes_whose_schemes_both_fit():
    tensors = {"weight": torch.ones(N, K).to(FP8), "weight_scale": torch.rand(2, 1)}
    scheme = {"num_bits": 8, "type": "float", "strategy": "block"}
    groups = {
        target: {"targets": [target], "weights": scheme | {"block_structure": [rows, K]}}
        for target, rows in {"Linear": 12, "Embedding": 16}.items()
    }
    config = packing.compressed_config("float-quantized") | {"config_groups": groups}
    assert_refused(tensors, config, "fits several")


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        (gptq, {"quant_method": "hqq"}, "quant_method = 'hqq' is not supported"),
        (gptq, {"quant_method": None}, "no quant_method"),
        (gptq, {"bits": 3}, "bits = 3 is not supported"),
        (gptq, {"bits": 8}, "scales has the shape"),
        (gptq, {"w_bit": 8}, "contradicts itself"),
        (gptq, {"group_size": 64}, r"scales has the shape \(4, 24\).*\(2, 24\)"),
        (gptq, {"group_size": 48}, "groups of 48 do not divide K = 128"),
        (gptq, {"group_size": 0}, "group_size must be"),
        (gptq, {"group_size": "32"}, "group_size must be"),
        (gptq, {"group_size": None}, "no group_size"),
        (gptq, {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (gptq, {"is_marlin_format": True}, "is_marlin_format"),
        (gptq, {"rotation": "hadamard"}, "`rotation` is not supported"),
        (awq, {"rotation": "random"}, "`rotation` is not supported"),
        (gptq, {"rotation_config": {"block_size": 32}}, "`rotation_config` is not supported"),
        (fp8, {"spinquant_config": {"r4": True}}, "`spinquant_config` is not supported"),
        (gptq, {"adapter": {"name": "lora", "rank": 8}}, "`adapter` is not supported"),
        (gptq, {"dynamic": {"+:*.mlp": {}}}, r"'\*.mlp' in the config's `dynamic` is not a reg"),
        (gptq, {"dynamic": ["mlp"]}, "`dynamic` must be a dict"),
        (gptq, {"dynamic": {".*": 8}}, "must be a dict, not 8"),
        (awq, {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        (awq, {"version": None, "checkpoint_format": "gemv"}, "'gemv' is not supported"),
        (pack_quantized, {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        (dividing_fp8, {"weight_scale_semantics": "other"}, "'other' is not supported"),
        (dividing_fp8, {"weight_scale_method": "row"}, "'row' is not supported, only 'block'"),
        (partial(gptq, group=8), {}, "multiple of 16"),
        (gptq, {"quant_method": "awq"}, "groups of 32 do not divide K = 16"),
        (awq, {"version": "GEMV"}, "'gemv' is not supported"),
        (awq, {"bits": 8}, "bits = 8"),
        (pack_quantized, {"format": "marlin-24"}, "'marlin-24' is not supported"),
        (pack_quantized, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (pack_quantized, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        (pack_quantized, {"config_groups": {}}, "none of the config_groups"),
        (packing.auto_round, {"packing_format": "mlx"}, "'mlx' is not supported"),
        (packing.auto_round, {"data_type": "mx_fp"}, "'mx_fp' is not supported"),
        (nvfp4, {"quant_algo": "W4A8_AWQ"}, "'w4a8_awq' is not supported"),
        (nf4, {"bnb_4bit_quant_type": "fp4"}, "'fp4' is not supported"),
        (nf4, {"load_in_8bit": True}, "load_in_8bit"),
        (fp8, {"weight_block_size": [16, 16]}, "weight_scale_inv has the shape"),
        (fp8, {"weight_block_size": [128]}, "two positive integers"),
    ],
)
def test_bad_config(layout, changes, cause):
    tensors, config, _ = layout(N, K)
    assert_refused(tensors, config | changes, cause)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_missing_cut_or_of_another_dtype(layout):
    tensors, config, _ = LAYOUTS[layout](N, K)
    optional = {"input_scale"} | (set() if config.get("desc_act") else {"g_idx"})
    for key in tensors.keys() - optional:
        part, x = key.removeprefix("weight."), tensors[key]
        assert_refused(without(tensors, key), config, f"{part} is missing")
        assert_refused(tensors | {key: x.double()}, config, f"{part} is torch.float64")
        if x.dim() and (key, x.dtype) != ("weight", FP8):  # Such a row may have any length.
            assert_refused(tensors | {key: x[..., :-1]}, config, "(shape|codes|divide|JSON)")


@pytest.mark.parametrize(
    ("layout", "part", "number"),
    [
        (gptq, "scales", torch.nan),
        (awq, "scales", torch.inf),
        (mxfp4, "scales", 255),
        (nvfp4, "weight_scale", torch.nan),
        (nvfp4, "weight_scale_2", torch.nan),
        (nf4, "weight.absmax", torch.nan),
        (nf4, "weight.quant_map", torch.nan),
        (fp8, "weight", torch.nan),
        (dividing_fp8, "weight_scale_inv", 0),
        (dividing_fp8, "weight_scale_inv", torch.inf),
        (fp8, "weight_scale_inv", torch.nan),
    ],
)
def test_nan(layout, part, number):
    tensors, config, _ = layout(N, K)
    tensors[part][(0,) * tensors[part].dim()] = number
    assert_refused(tensors, config, "NaN")


def test_uneven_groups():
    tensors, config, _ = gptq(N, K, desc_act=True)
    tensors["g_idx"][0] = (tensors["g_idx"][0] + 1) % 4
    assert_refused(tensors, config, "g_idx does not put 32 columns in each group")


@pytest.mark.parametrize(("stored", "format"), [(8, "gptq"), (7, "gptq_v2")])
def test_zero_points_of_the_other_gptq_format(stored, format):
    tensors, config, _ = gptq(N, K)
    tensors["qzeros"] = packing.words(torch.full((K // 32, N), stored))
    assert_refused(tensors, config | {"sym": True, "checkpoint_format": format}, "off by one")


def test_zero_points_of_a_symmetric_scheme():
    tensors = {"weight": torch.ones(N, K).to(FP8), "weight_scale": torch.ones(N, 1)}
    scheme = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    config = packing.compressed_config("float-quantized", **scheme)
    zeros = torch.zeros(N, 1, dtype=torch.int8)
    assert values(tensors | {"weight_zero_point": zeros}, config).equal(torch.ones(N, K))
    assert_refused(tensors | {"weight_zero_point": zeros + 1}, config, "says symmetric")


def test_a_tensor_that_would_change_the_values():
    tensors, config, _ = nvfp4(N, K)
    assert_refused(tensors | {"pre_quant_scale": torch.ones(K)}, config, "pre_quant_scale")


def test_not_one_layer():
    tensors, config, _ = awq(N, K)
    with pytest.raises(ValueError, match="more than one layer"):
        values(named(tensors) | {"lm_head.weight": torch.ones(1)}, config)
    with pytest.raises(ValueError, match="qweight is missing"):
        values({}, config)
    with pytest.raises(TypeError, match="must be a dict"):
        values(tensors, "awq")
