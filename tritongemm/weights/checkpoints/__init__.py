"""Reading the layers of quantised checkpoints. Each reader unpacks codes and changes no value."""

from collections.abc import Callable, Mapping

from torch import Tensor

from tritongemm.weights.checkpoints import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    floats,
    gptq,
)
from tritongemm.weights.checkpoints.layer import Layer
from tritongemm.weights.checkpoints.settings import Config, choice, settings_for_layer
from tritongemm.weights.plain import PlainWeight

Reader = Callable[[Layer, Config], PlainWeight]

READERS: dict[str, Reader] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "auto-round": auto_round.read,
    "compressed-tensors": compressed_tensors.read,
    "mxfp4": floats.read_mxfp4,
    "modelopt": floats.read_modelopt,
    "bitsandbytes": bitsandbytes.read,
    "fp8": floats.read_fp8,
    "fbgemm_fp8": floats.read_fbgemm,
}
# With any of these keys, the weights are right only together with a step that we do not take.
# Nothing in a layer's tensors need show it, so the config is all that there is to go by.
ROTATES = "the weights may be right only for rotated activations"
UNSUPPORTED_KEYS = {
    "rotation": ROTATES,  # GPTQModel
    "rotation_config": ROTATES,  # auto-round
    "spinquant_config": ROTATES,  # auto-round
    "transform_config": ROTATES,  # compressed-tensors
    "adapter": "the weights need the correction in another file",  # GPTQModel
}


def read(tensors: Mapping[str, Tensor], config: Config) -> PlainWeight:
    """Read one layer's weight from its tensors and the checkpoint's `quantization_config`.

    The tensors go by their last names or their whole ones. With whole ones, errors name the layer.
    """
    layer = Layer(tensors)
    try:
        reader = READERS[method_of(config)]
        weight = reader(layer, settings_for_layer(config, layer.name))
        layer.check_all_taken()
        weight.check()
    except ValueError as error:
        raise ValueError(f"{layer.name or 'from_checkpoint'}: {error}") from None
    return weight


def activations(tensors: Mapping[str, Tensor], config: Config) -> str | None:
    """Return the format that a layer's products rounded their input to, if we saved it."""
    is_ours = compressed_tensors.SIGNATURE.items() <= config.items()
    return compressed_tensors.activations(Layer(tensors), config) if is_ours else None


def method_of(config: Config) -> str:
    """Return the config's key in `READERS`. Raises ValueError if no reader can honour it."""
    if not isinstance(config, Mapping):
        raise TypeError(f"the quantization_config must be a dict, not {type(config).__name__}")
    for key, reason in UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise ValueError(f"the config's `{key}` is not supported: {reason}")
    # Early releases of bitsandbytes and ModelOpt wrote no `quant_method`.
    implied = None
    if "load_in_4bit" in config:
        implied = "bitsandbytes"
    elif "quant_algo" in config:
        implied = "modelopt"
    return choice(config, "quant_method", among=tuple(READERS), default=implied)
