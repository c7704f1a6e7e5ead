"""`from_pretrained`: a transformers model from a quantised checkpoint."""

import copy
import os
from typing import Any

from tritongemm.weights import checkpoints

# These say where the files are, so the config and the model both need them.
HUB_KEYWORDS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
UNSUPPORTED_KEYWORDS = {
    "quantization_config": "the checkpoint says how it is quantised",
    "gguf_file": "GGUF's formats are not supported",
    **dict.fromkeys(
        ["device_mesh", "distributed_config", "tp_plan", "tp_size"],
        "quantised weights cannot be sharded",
    ),
}


def from_pretrained(folder_or_name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The transformers model of a quantised checkpoint, with a `QuantizedWeight` in each layer.

    The keywords are those of transformers' `from_pretrained`, such as `dtype` and `device_map`.
    The weights are unpacked one at a time, on their device, and the dense model is never made.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("from_pretrained needs the extra `tritongemm[models]`") from error
    from tritongemm.models.pretrained import checkpoint_files, quantizer

    for keyword, reason in UNSUPPORTED_KEYWORDS.items():
        if kwargs.get(keyword) is not None:
            raise ValueError(f"from_pretrained takes no {keyword}: {reason}")
    source = os.path.expanduser(folder_or_name)
    hub = {key: kwargs.pop(key) for key in HUB_KEYWORDS if key in kwargs}
    wants_report = kwargs.pop("output_loading_info", False)
    config, kwargs = _model_config(source, hub, kwargs)
    scheme = checkpoint_files.quantization_config(source, config, hub)
    checkpoints.method_of(scheme)  # An unknown one is refused before the weights are downloaded.
    # transformers chooses a quantizer by the config, and allows no second one for "gptq".
    config.quantization_config = {"quant_method": quantizer.NAME, "checkpoint": scheme}
    if file := checkpoint_files.autogptq_weights(source, scheme, hub):
        config.transformers_weights = file

    architecture, *_ = config.architectures or ["AutoModelForCausalLM"]
    # One that transformers does not have comes with the checkpoint, as remote code.
    model_class: Any = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    if model_class is not transformers.AutoModelForCausalLM:
        hub.pop("code_revision", None)
    try:
        model, report = model_class.from_pretrained(
            source, config=config, output_loading_info=True, **hub, **kwargs
        )
    except Exception:
        # What transformers raises for a damaged file may be of any type, and does not name it.
        checkpoint_files.check_weights(source, config, hub, kwargs)
        raise
    if report["missing_keys"]:  # transformers has filled them with random numbers.
        raise ValueError(f"{min(report['missing_keys'])}: the checkpoint has no tensor for it")
    return (model, report) if wants_report else model


def _model_config(
    source: str, hub: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the config, changed by the keywords that name its fields, and the other keywords."""
    from transformers import AutoConfig, PreTrainedConfig

    given = kwargs.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), kwargs
    # The config has fields of these names too, but "auto" is for the model to resolve.
    dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config, unused = AutoConfig.from_pretrained(
        given or source, return_unused_kwargs=True, **hub, **kwargs
    )
    return config, {key: kwargs[key] for key in kwargs if key in unused} | dtypes
