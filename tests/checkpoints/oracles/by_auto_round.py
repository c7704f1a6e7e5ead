"""GPTQ, AWQ and auto-round's own format."""

import gc
import json
import sys
from functools import partial
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.checkpoints.models import small_model
from tests.checkpoints.oracles import config_in, tensors_in, write_dequantized


def write(folder, format, kind="llama", **scheme):
    dense = folder.with_suffix(".dense")
    small_model(kind).save_pretrained(dense)
    words = Tokenizer(models.WordLevel({"word": 0}, "word"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(dense)
    rounder = AutoRound(str(dense), iters=0, disable_opt_rtn=True, device_map="cpu", **scheme)
    _, written = rounder.quantize_and_save(str(dense / "quantized"), format=format)
    Path(written).rename(folder)
    dequantize = from_awq if format == "auto_awq" else from_gptq
    if format == "auto_round":  # It is the package that chooses how to pack this one.
        dequantize = {
            "auto_round": partial(from_own, module=qlinear_torch),
            "auto_round:auto_gptq": partial(from_own, module=qlinear_torch_zp),
            "auto_round:auto_awq": from_awq,
        }[config_in(folder)["quantization_config"]["packing_format"]]
    write_dequantized(folder, ".qweight", dequantize)


def from_own(parts, module):
    """Its bits are those at which the zero points fill their words."""
    groups, n = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // n
    k = 32 * len(parts["qweight"]) // bits
    layer = module.QuantLinear(bits, k // groups, k, n, bias=False)
    layer.load_state_dict(parts)
    return layer.float()(torch.eye(k)).T


def from_awq(parts):
    size = len(parts["qweight"]) // len(parts["scales"])
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, size).T


def from_gptq(parts, module=qlinear_torch_zp):
    (groups, n), k = parts["scales"].shape, len(parts["g_idx"])
    if n > k:  # With a g_idx, its layer computes only the first K outputs.
        halves = [{key: x.chunk(2, -1)[i] for key, x in parts.items()} for i in (0, 1)]
        return torch.cat([from_gptq(x | {"g_idx": parts["g_idx"]}, module) for x in halves])
    bits = 32 * len(parts["qweight"]) // k
    layer = module.QuantLinear(bits, k // groups, k, n, bias=False, g_idx=True)
    layer.load_state_dict(parts)
    return layer.float()(torch.eye(k)).T


def derive(folder, source, change, dequantize, **settings):
    """auto-round can read act-order and the second format, but it writes neither."""
    folder.mkdir()
    config = config_in(source)
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: change(key, x) for key, x in tensors_in(source).items()}
    save_file(tensors, folder / "model.safetensors")
    write_dequantized(folder, ".qweight", dequantize)


def shuffle_groups(key, x):
    return x[torch.randperm(len(x))] if key.endswith("g_idx") else x


if __name__ == "__main__":
    gc.freeze()  # auto-round collects garbage at each step, which took half of the time.
    out = Path(sys.argv[1])
    write(out / "gptq", "auto_gptq", bits=4, group_size=32, sym=True)
    write(out / "gptq-zeros", "auto_gptq", bits=4, group_size=64, sym=False)
    write(out / "gptq-rows", "auto_gptq", bits=4, group_size=-1, sym=True)
    write(out / "gptq-8-bits", "auto_gptq", bits=8, group_size=32, sym=True)
    mixed = {
        "model.layers.0.mlp.up_proj": {"bits": 8},
        "model.layers.0.mlp.down_proj": {"bits": 16},
    }
    write(out / "gptq-dynamic", "auto_gptq", bits=4, group_size=32, layer_config=mixed)
    write(out / "awq", "auto_awq", bits=4, group_size=32, sym=False)
    write(out / "awq-experts", "auto_awq", "qwen3_moe", bits=4, group_size=32, sym=False)
    # Without a model, it would start worker processes, which takes most of a minute.
    own = partial(write, format="auto_round", disable_model_free=True)
    own(out / "own", bits=4, group_size=32, sym=True, layer_config=mixed)
    own(out / "own-awq", bits=4, group_size=64, sym=False)
    one_wide = {"model.layers.0.mlp.up_proj": {"bits": 8, "sym": True}}  # That rules AWQ's out.
    own(out / "own-zeros", bits=4, group_size=64, sym=False, layer_config=one_wide)
    derive(out / "gptq-act-order", out / "gptq-zeros", shuffle_groups, from_gptq, desc_act=True)
    from_v2 = partial(from_gptq, module=qlinear_torch)
    derive(
        out / "gptq-v2", out / "gptq-zeros", lambda _, x: x, from_v2, checkpoint_format="gptq_v2"
    )
