"""A checkpoint's files: those of early writers, and damaged ones."""

import json
import re

import pytest
import torch

import tritongemm
from tests.checkpoints.packing import awq, gptq, nvfp4
from tests.reference import DEVICE

pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import Checkpoint
from tests.checkpoints.models import assert_same_weights

AUTOGPTQ = {"bits": 4, "group_size": 32, "desc_act": False, "model_file_base_name": None}
AUTOAWQ = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
DAMAGE = {
    "is truncated or damaged": lambda content: content[:-100],
    "is empty": lambda _: b"",
    "is a Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 9\n",
}


@pytest.mark.parametrize(
    ("layout", "file", "settings"),
    [
        (nvfp4, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        (gptq, "quantize_config.json", AUTOGPTQ),
        (awq, "quant_config.json", AUTOAWQ),
    ],
)
def test_settings_in_a_file_of_their_own(layout, file, settings, tmp_path):
    checkpoint = Checkpoint(tmp_path, layout)
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    checkpoint.scheme = None
    with pytest.raises(ValueError, match="no quantization_config"):
        checkpoint.load()
    (checkpoint.save() / file).write_text(json.dumps(settings))
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())
    for content, cause in {"{": "is truncated or damaged", "[]": "must hold a JSON object"}.items():
        (checkpoint.save() / file).write_text(content)
        with pytest.raises(ValueError, match=f"{file} {cause}"):
            checkpoint.load()


def test_a_rotation_that_only_the_writers_own_file_has_is_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, gptq)
    file = checkpoint.save() / "quantize_config.json"
    file.write_text(json.dumps(AUTOGPTQ | {"rotation": "hadamard"}))
    with pytest.raises(ValueError, match="`rotation` is not supported"):
        checkpoint.load()
    for harmless in json.dumps(AUTOGPTQ | {"rotation": None}), "{":
        file.write_text(harmless)
        assert_same_weights(checkpoint.load(), checkpoint.dense_model())


def test_autogptqs_name_for_the_weights(tmp_path):
    checkpoint = Checkpoint(tmp_path, gptq)
    checkpoint.scheme["model_file_base_name"] = "gptq_model-4bit-32g"
    dense_model = checkpoint.dense_model()
    assert_same_weights(checkpoint.load(), dense_model)  # The file was renamed after it was saved.
    folder = checkpoint.save()
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_same_weights(tritongemm.from_pretrained(folder).to(DEVICE), dense_model)


@pytest.mark.parametrize(
    ("shards", "name"),
    [
        (1, "model.safetensors"),
        (2, "model-1.safetensors"),
        (2, "model.safetensors.index.json"),
        (1, "pytorch_model.bin"),
    ],
)
def test_damaged_file(shards, name, tmp_path):
    checkpoint = Checkpoint(tmp_path, awq)
    del checkpoint.config["dtype"]  # Then transformers opens the first file before we do.
    folder = checkpoint.save(shards)
    file = folder / name
    if file.suffix == ".bin":
        (folder / "model.safetensors").unlink()
        torch.save(checkpoint.tensors, file)
    content = file.read_bytes()
    for cause, damage in DAMAGE.items():
        file.write_bytes(damage(content))
        with pytest.raises(ValueError, match=f"{re.escape(str(file))} {cause}"):
            tritongemm.from_pretrained(folder)


def test_a_damaged_file_that_is_not_loaded_hides_no_error(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq)
    (checkpoint.save() / "pytorch_model.bin").touch()
    checkpoint.scheme["bits"] = 3
    with pytest.raises(ValueError, match="bits = 3"):
        checkpoint.load()
