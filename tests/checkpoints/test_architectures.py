"""Models whose checkpoints have layers that are not run, or whose code views a weight."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.checkpoints.packing import awq, deepseek_v4_fp4, deepseek_v4_fp8, fp8
from tritongemm import QuantizedWeight

transformers = pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import Checkpoint, assert_same_logits  # noqa: E402
from tests.checkpoints.models import assert_same_weights  # noqa: E402


def copy_first_layer(checkpoint, prefix):
    first = "model.layers.0."
    checkpoint.tensors |= {
        key.replace(first, prefix): x.clone()
        for key, x in checkpoint.tensors.items()
        if key.startswith(first)
    }


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [
        ("deepseek_v3", "model.layers.61."),
        ("deepseek_v3", "model.layers.1."),  # After the last layer of a model of any other size.
        ("glm4_moe", "model.layers.46."),
        ("qwen3_next", "mtp.layers.0."),
    ],
)
def test_layer_that_predicts_further_tokens(kind, prefix, tmp_path):
    checkpoint = Checkpoint(tmp_path, fp8, kind)
    copy_first_layer(checkpoint, prefix)
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())
    copy_first_layer(checkpoint, "model.layers.2.")
    with pytest.raises(ValueError, match=r"model\.layers\.2\..* has no weight for this layer"):
        checkpoint.load()


def test_a_weight_that_is_loaded_is_never_skipped(tmp_path, monkeypatch):
    """GLM-4.5's class ignores layer 46, which only its smaller model does not run."""
    from transformers.core_model_loading import Transpose, WeightConverter

    from tritongemm.compat import huggingface

    skipped = "_keys_to_ignore_on_load_unexpected"
    monkeypatch.setattr(transformers.LlamaForCausalLM, skipped, [r"layers\.0"])
    transposing = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose(0, 1)])
    monkeypatch.setattr(huggingface, "get_model_conversion_mapping", lambda _: [transposing])
    with pytest.raises(ValueError, match="q_proj: transformers rearranges this weight"):
        Checkpoint(tmp_path, fp8).load()


@pytest.mark.parametrize(
    ("layout", "experts", "prefix"), [(fp8, fp8, "model."), (deepseek_v4_fp8, deepseek_v4_fp4, "")]
)
def test_deepseek_v4(layout, experts, prefix, tmp_path, launches):
    checkpoint = Checkpoint(tmp_path, layout, "deepseek_v4", ends=("wo_a", "wo_b"))
    for key, x in list(checkpoint.dense.items()):
        if ".experts." in key:
            checkpoint.quantize(key, experts, x.shape)
    checkpoint.tensors = {
        prefix + key.removeprefix("model.") if key.startswith("model.") else key: x
        for key, x in checkpoint.tensors.items()
    }
    assert_same_weights(model := checkpoint.load(), dense_model := checkpoint.dense_model())
    # transformers 5.17 loads the norms in float32, and then cannot run even the dense model.
    assert_same_logits(model.to(torch.bfloat16), dense_model.to(torch.bfloat16))
    quantized = [name for name, x in model.named_parameters() if isinstance(x, QuantizedWeight)]
    assert len(quantized) == 3  # All but the grouped layer.
    assert len(launches) >= 3


def test_a_linear_layer_of_the_models_own_stays_quantised(tmp_path):
    model = Checkpoint(tmp_path, fp8, "falcon", ends=("dense",)).load()
    assert isinstance(model.transformer.h[0].self_attention.dense.weight, QuantizedWeight)


def test_awq_scales_on_an_activation(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq, "falcon", ends=("h_to_4h", "4h_to_h"))
    mlp, scales = "transformer.h.0.mlp", 2.0 ** torch.randint(-2, 3, (512,))
    checkpoint.tensors[f"{mlp}.act.scales"] = scales.half()
    checkpoint.dense[f"{mlp}.dense_4h_to_h.weight"] /= scales
    assert_same_logits(checkpoint.load(), checkpoint.dense_model())
    checkpoint.tensors[f"{mlp}.act.scales"] = scales[:5]
    with pytest.raises(ValueError, match=r"act\.scales: its shape, \(5,\), fits no layer"):
        checkpoint.load()


class Views(nn.Module):
    def __init__(self, slices):
        super().__init__()
        self.config = SimpleNamespace(slices=slices)

    def forward(self, x):
        weight = self.through_a_variable.weight.to(x.dtype).T
        x = x @ weight.reshape(2, -1) @ self.only_multiplied.weight.T
        if self.config.slices > 1:
            x = x @ self.by_the_config.weight.split(2)[0]
        if x.dim() == 3:
            x = x @ torch.chunk(self.by_the_input.weight, 2)[0]
        return self.helper(x)

    def helper(self, x):
        return x @ self.in_a_helper.weight[:8]

    def never_called(self):
        return self.only_multiplied.weight[0]


def test_which_weights_are_viewed():
    from tritongemm.models.viewed_weights import viewed_weights

    always = {"0.through_a_variable.weight", "0.by_the_input.weight", "0.in_a_helper.weight"}
    assert viewed_weights(nn.Sequential(Views(slices=1))) == always
    assert viewed_weights(nn.Sequential(Views(slices=2))) == always | {"0.by_the_config.weight"}
