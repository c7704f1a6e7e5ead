"""Checkpoints that other packages write or read, against their dequantisers. See oracles/."""

import os
import pickle
from importlib.util import find_spec

import pytest
import torch

import tritongemm
from tests.reference import python
from tests.weights.making import FORMATS

transformers = pytest.importorskip("transformers")

from tests.checkpoints.models import assert_same_weights, save, small_model  # noqa: E402
from tests.checkpoints.oracles import by_transformers, config_in, tensors_in  # noqa: E402

# How many checkpoints each package dequantises.
CASES = {
    "auto_round": 12,
    "bitsandbytes": 4,
    "compressed_tensors": 11,
    "modelopt": 6,
    "transformers": 5,
}
# Every other is exact. This one divides by a scale, where we multiply by its rounded reciprocal.
TOLERANCES = {"NVFP4": 2.0**-21}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": None, "HF_HUB_OFFLINE": "1"}


def require(package):
    can_run = find_spec(package) and (package != "modelopt" or hasattr(torch.jit, "script"))
    if not can_run and os.environ.get("TRITONGEMM_TEST_ORACLES") != "required":
        pytest.skip("needs the extra `oracles`, and for ModelOpt a torch with torch.jit.script")


@pytest.mark.parametrize("package", CASES)
def test_checkpoints_of(package, tmp_path):
    require(package)
    if package == "transformers":
        by_transformers.write_all(tmp_path)
    else:
        if package == "modelopt":  # Its script also dequantises what we save in its layout.
            model = small_model("mixtral")
            tritongemm.accelerate(model, weights="nvfp4")
            model.save_pretrained(tmp_path / "ours")
        script = f"tests.checkpoints.oracles.by_{package}"
        python("-m", script, tmp_path, AR_DISABLE_META_LOAD="1", **ON_CPU)
    folders = [file.parent for file in tmp_path.glob("*/dequantized.pt")]
    assert len(folders) == CASES[package]
    for folder in folders:
        check(folder, tolerance=TOLERANCES.get(folder.name, 0))


def test_other_packages_read_what_we_save(tmp_path):
    require("bitsandbytes")
    require("compressed_tensors")
    cases = {
        f"{kind}-{x}": (kind, {"weights": x}) for kind in ("llama", "mixtral") for x in FORMATS
    }
    cases |= {
        "llama-two-groups": ("llama", {"weights": "int4"}),
        "llama-fp8-groups": ("llama", {"weights": "fp8", "group_size": 64}),
        "llama-nf4-rows": ("llama", {"weights": "nf4", "group_size": -1, "skip": "o_proj"}),
        "mixtral-dense-down": ("mixtral", {"weights": "int8", "skip": "down_proj"}),
        "mixtral-own-names": ("mixtral", {"weights": "int8", "skip": "o_proj"}),
        "gpt_oss": ("gpt_oss", {"weights": "mxfp4", "skip": "self_attn"}),
    }
    expected = {}
    for name, (kind, recipe) in cases.items():
        narrow = {"intermediate_size": 96} if name.endswith(("two-groups", "rows")) else {}
        model = small_model(kind, **narrow).eval()
        tritongemm.accelerate(model, **recipe)
        has_own_names = name.endswith("own-names")
        if has_own_names:  # The experts are then in the larger of two groups.
            tritongemm.accelerate(model, weights="int4")
        if name not in ("gpt_oss", "mixtral-nvfp4"):  # Those have other packages' layouts.
            model.save_pretrained(tmp_path / "by-layer" / name)
        if name not in ("mixtral-int4", "mixtral-nvfp4", "mixtral-nf4"):  # The manual says why.
            model.save_pretrained(tmp_path / "whole" / name, save_original_format=not has_own_names)
            plain = pickle.loads(pickle.dumps(tritongemm.dequantize(model)))  # It runs in torch.
            expected[name] = plain(torch.arange(4)[None]).logits.float()
    python("-m", "tests.checkpoints.oracles.reading", tmp_path, **ON_CPU)
    for folder in list(tmp_path.glob("by-layer/*")):
        check(folder, tolerance=TOLERANCES["NVFP4"] if "nvfp4" in folder.name else 0)
    for name, logits in expected.items():
        found = torch.load(tmp_path / "whole" / name / "logits.pt").float()
        assert (found - logits).norm() < 0.02 * logits.norm(), name  # A few of bf16's roundings.


def check(folder, tolerance):
    """Each layer by itself, and then the model against a dense one of the package's weights."""
    config, tensors = config_in(folder), tensors_in(folder)
    dequantized = torch.load(folder / "dequantized.pt")
    assert len(dequantized) >= 2
    for name, expected in dequantized.items():
        keys = [key for key in tensors if key.startswith((f"{name}.", f"{name}_"))]
        layer = {key: tensors[key] if key.endswith("bias") else tensors.pop(key) for key in keys}
        weight = tritongemm.QuantizedWeight.from_checkpoint(layer, config["quantization_config"])
        found = weight.dequantize(torch.float32)
        assert 0.005 < expected.std() < 0.1, f"{folder.name}: {name} is not a real weight"
        assert found.shape == expected.shape
        assert found.allclose(expected, rtol=tolerance, atol=0), f"{folder.name}: {name}"
        is_transposed = config["model_type"] in ("gpt2", "gpt_oss")
        key = name if expected.dim() == 3 else f"{name}.weight"
        tensors[key] = expected.mT if is_transposed else expected

    dense = save(folder.with_suffix(".dequantized"), config, tensors)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    assert_same_weights(tritongemm.from_pretrained(folder, dtype=torch.float32), theirs, tolerance)
