"""Checkpoints that other packages wrote, against their own dequantisers. See oracles/."""

import os
from importlib.util import find_spec

import pytest
import torch

import tritongemm
from tests.reference import python

transformers = pytest.importorskip("transformers")

from tests.checkpoints.models import assert_same_weights, save  # noqa: E402
from tests.checkpoints.oracles import by_transformers, config_in, tensors_in  # noqa: E402

# How many checkpoints each package writes.
CASES = {
    "auto_round": 11,
    "bitsandbytes": 4,
    "compressed_tensors": 11,
    "modelopt": 5,
    "transformers": 5,
}
# Every other is exact. This one divides by a scale, where we multiply by its rounded reciprocal.
TOLERANCES = {"NVFP4": 2.0**-21}


@pytest.mark.parametrize("package", CASES)
def test_checkpoints_of(package, tmp_path):
    can_run = find_spec(package) and (package != "modelopt" or hasattr(torch.jit, "script"))
    if not can_run and os.environ.get("TRITONGEMM_TEST_ORACLES") != "required":
        pytest.skip("needs the extra `oracles`, and for ModelOpt a torch with torch.jit.script")
    if package == "transformers":
        by_transformers.write_all(tmp_path)
    else:
        on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": None, "HF_HUB_OFFLINE": "1"}
        script = f"tests.checkpoints.oracles.by_{package}"
        python("-m", script, tmp_path, AR_DISABLE_META_LOAD="1", **on_cpu)
    folders = [file.parent for file in tmp_path.glob("*/dequantized.pt")]
    assert len(folders) == CASES[package]
    for folder in folders:
        check(folder, tolerance=TOLERANCES.get(folder.name, 0))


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
