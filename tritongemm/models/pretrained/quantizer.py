"""Our part in transformers' loading of a model. Importing this imports transformers.

transformers builds the model on the meta device. We take the quantised parameters out, it loads
the others, and we put ours back.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritongemm.compat import huggingface
from tritongemm.compat.experts import is_experts
from tritongemm.models import quantized_model
from tritongemm.models.pretrained import experts, placement, scaled_activations
from tritongemm.models.pretrained.placement import Source, Tensors, owner, place, prediction_layers
from tritongemm.models.viewed_weights import viewed_weights
from tritongemm.quantized.weight import QuantizedWeight
from tritongemm.weights import checkpoints
from tritongemm.weights.checkpoints.layer import ACTIVATION_SCALES, split
from tritongemm.weights.plain import PlainWeight

NAME = "tritongemm"


@register_quantization_config(NAME)
class QuantizationConfig(QuantizationConfigMixin):
    """The config by which transformers finds our `Quantizer`.

    `checkpoint` is the `quantization_config` of the checkpoint's own config.json.
    """

    def __init__(self, checkpoint: dict[str, Any], quant_method: Any = NAME) -> None:
        self.checkpoint, self.quant_method = checkpoint, quant_method


class BaseQuantizer(huggingface.Quantizer):
    """What loading a quantised checkpoint shares with quantising a dense one as it loads."""

    quantization_config: Any
    shapes: dict[str, torch.Size]  # Those of the parameters, as the config calls for them.
    is_trainable = True  # With adapters.
    is_compileable = True

    def __init__(self, quantization_config: QuantizationConfigMixin, **_: Any) -> None:
        # What transformers loads is dense. Told otherwise, it would not cast all of it to `dtype`.
        super().__init__(quantization_config, pre_quantized=False)

    def is_serializable(self) -> bool:
        return True  # By the method that `quantized_model.equip` gives the model.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Refuse to offload weights, which is also what "cpu" means in a map beside a GPU."""
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ValueError(
                f"quantised weights cannot be offloaded, but the device_map uses {sorted(devices)}"
            )

    def check_shapes(self, model: Any) -> None:
        """Refuse tensors of the wrong shape. With a quantizer, transformers 5.17 does not."""
        for name, x in model.named_parameters():
            _check_shape(name, x.shape, expected=self.shapes.get(name, x.shape))

    def finish(self, model: Any) -> None:
        """Have quantised experts run on our kernels, and give the model its methods for saving."""
        stacks = [x for module in filter(is_experts, model.modules()) for x in module.parameters()]
        if any(isinstance(x, QuantizedWeight) for x in stacks):
            model.set_experts_implementation(experts.IMPLEMENTATION)
        quantized_model.equip(model)


@register_quantizer(NAME)
class Quantizer(BaseQuantizer):
    """Loads the layers of a quantised checkpoint as `QuantizedWeight`s."""

    def before_loading(self, model: Any, checkpoint_files: list[str]) -> None:
        # The files are mapped into memory, so this reads no weight yet.
        checkpoint = {
            key: x for file in checkpoint_files for key, x in load_state_dict(file).items()
        }
        if checkpoints.method_of(self.quantization_config.checkpoint) == "awq":
            scaled_activations.insert(model, checkpoint)
        self.shapes = {name: x.shape for name, x in model.named_parameters()}
        huggingface.ignore(model, prediction_layers(model.config))
        self.sources = place(model, checkpoint)
        if not self.sources:
            raise ValueError(
                "the config says that the model is quantised, but none of its layers is"
            )
        _untie(model, self.sources, checkpoint)
        self.dense = _must_be_dense(model, self.sources)
        for name, source in self.sources.items():
            _take_out(model, name, source, is_dense=name in self.dense)
            _drop_empty_biases(model, name, source)
        layers = [layer for source in self.sources.values() for layer in source.layers()]
        parts = {split(key)[1] for layer in layers for key in layer} - {"weight", "bias"}
        huggingface.ignore(
            model, [rf"[._]{re.escape(part)}$" for part in parts | ACTIVATION_SCALES]
        )
        # A checkpoint's keys may lack the base model's prefix.
        names = [name.removeprefix(f"{model.base_model_prefix}.") for name in self.sources]
        huggingface.ignore(model, map(re.escape, names))

    def after_loading(self, model: Any) -> None:
        self.check_shapes(model)
        while self.sources:
            name, source = self.sources.popitem()
            config = self.quantization_config.checkpoint
            _put_back(model, name, source, config, is_dense=name in self.dense)
        self.finish(model)


def _untie(model: Any, quantized: Collection[str], checkpoint: Tensors) -> None:
    """Untie a head from its embedding if either was quantised, whatever the config says."""
    rename = huggingface.key_renamer(model, model.state_dict())
    for follower, leader in list(model.all_tied_weights_keys.items()):
        if follower not in quantized:
            if leader not in quantized:
                continue
            if not any(rename(key).name == follower for key in checkpoint):
                raise ValueError(
                    f"{leader}: it cannot be quantised, since {follower} is tied to it"
                )
        del model.all_tied_weights_keys[follower]


def _must_be_dense(model: Any, quantized: Collection[str]) -> set[str]:
    """Name the weights with which the model may do more than multiply, such as an embedding's."""
    viewed = viewed_weights(model)

    def is_only_multiplied(name: str) -> bool:
        module, _ = owner(model, name)
        is_product = isinstance(module, nn.Linear | Conv1D) or is_experts(module)
        return is_product and name not in viewed

    return {name for name in quantized if not is_only_multiplied(name)}


def _take_out(model: Any, name: str, source: Source, *, is_dense: bool) -> None:
    """Swap a parameter for a buffer of its final size, which `device_map` counts and places."""
    module, attribute = owner(model, name)
    dense = getattr(module, attribute)
    delattr(module, attribute)
    setattr(module, attribute, dense.detach())  # No longer a parameter, but models initialise it.
    stored_size = sum(x.nbytes for layer in source.layers() for x in layer.values())
    reserve = torch.empty(
        dense.nbytes if is_dense else stored_size, dtype=torch.uint8, device="meta"
    )
    module.register_buffer(f"{attribute}_reserve", reserve, persistent=False)


def _drop_empty_biases(model: Any, name: str, source: Source) -> None:
    """Have the loader skip the bias of zeros that AutoGPTQ stores for a layer that has none."""
    module, _ = owner(model, name)
    if getattr(module, "bias", None) is not None:
        return
    biases = {
        key: x for layer in source.layers() for key, x in layer.items() if key.endswith(".bias")
    }
    for key, bias in biases.items():
        if bias.any():
            raise ValueError(f"{key}: it is not zero, but the model's layer has no bias")
    if biases:
        path, _, _ = name.rpartition(".")
        huggingface.ignore(model, [rf"{re.escape(path)}\..*bias$"])


def _put_back(
    model: Any, name: str, source: Source, config: dict[str, Any], *, is_dense: bool
) -> None:
    """Read a quantised parameter onto the device that `device_map` chose, and set it in place."""
    module, attribute = owner(model, name)
    dense, device = getattr(module, attribute), getattr(module, f"{attribute}_reserve").device
    delattr(module, attribute)
    delattr(module, f"{attribute}_reserve")
    is_transposed = placement.is_transposed(module)
    shape = dense.mT.shape if is_transposed else dense.shape
    activations = checkpoints.activations(next(source.layers()), config)

    def read(layer: Tensors, shape: Sequence[int]) -> PlainWeight:
        plain = checkpoints.read({key: x.to(device) for key, x in layer.items()}, config)
        _check_shape(split(next(iter(layer)))[0], plain.codes.shape, expected=shape)
        return plain

    def parameter(plain: PlainWeight) -> nn.Parameter:
        if is_dense:
            weight = plain.dequantize(dense.dtype)
        else:
            weight = QuantizedWeight.from_plain(plain, dense.dtype, activations)
        return nn.Parameter(weight.mT if is_transposed else weight, requires_grad=False)

    if source.layer is not None:
        plain = read(source.layer, shape)
        if dense.dim() == 3 and is_transposed and plain.format != "mxfp4":
            raise ValueError(f"{name}: the checkpoint does not say if it is (E, N, K) or (E, K, N)")
        setattr(module, attribute, parameter(plain))
        return
    _, n, k = shape
    plains = [[read(x, (n // len(layers), k)) for x in layers] for layers in source.experts]
    if experts.can_stack(plains):
        setattr(module, attribute, parameter(experts.stack(plains)))
    elif is_transposed or getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{name}: the experts of {type(module).__name__} must share one scheme")
    else:
        lists = [nn.ParameterList(map(parameter, parts)) for parts in plains]
        setattr(module, attribute, experts.SeparateExperts(lists))


def _check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(
            f"{name}: its shape is {tuple(found)}, but the config calls for {tuple(expected)}"
        )
