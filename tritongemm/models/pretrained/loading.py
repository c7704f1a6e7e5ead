"""`from_pretrained`: a transformers model with quantised weights, from a checkpoint."""

import copy
import os
from collections.abc import Iterable
from typing import Any

from tritongemm.models.accelerate import recipe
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
    "quantization_config": "the checkpoint or `weights` says how it is quantised",
    "gguf_file": "GGUF's formats are not supported",
    **dict.fromkeys(
        ["device_mesh", "distributed_config", "tp_plan", "tp_size"],
        "shard the loaded model, with torch's fully_shard or parallelize_module",
    ),
}


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    *,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a checkpoint as a transformers model, with a `QuantizedWeight` in each layer.

    A dense checkpoint needs `weights`, which with `activations`, `group_size` and `skip` is as in
    `accelerate`. The other keywords are transformers', such as `dtype` and `device_map`. The
    weights are unpacked or rounded one at a time, so the dense model is never made.
    """
    wanted = recipe.checked(
        "from_pretrained",
        weights=weights,
        activations=activations,
        group_size=group_size,
        skip=skip,
    )
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("from_pretrained needs the extra `tritongemm[models]`") from error
    from tritongemm.models.pretrained import checkpoint_files, quantizer, rounding

    for keyword, reason in UNSUPPORTED_KEYWORDS.items():
        if kwargs.get(keyword) is not None:
            raise ValueError(f"from_pretrained takes no {keyword}: {reason}")
    source = os.path.expanduser(folder_or_name)
    hub = {key: kwargs.pop(key) for key in HUB_KEYWORDS if key in kwargs}
    wants_report = kwargs.pop("output_loading_info", False)
    config, kwargs = _model_config(source, hub, kwargs)
    scheme = checkpoint_files.quantization_config(source, config, hub)
    if scheme is None:
        if wanted is None:
            raise ValueError(
                f"{source} is not quantised: its config.json has no quantization_config, and none "
                f"of {', '.join(checkpoint_files.SETTINGS_FILES)} was found. To quantise it as it "
                'loads, pass a format, such as weights="int4"'
            )
        config.quantization_config = {"quant_method": rounding.NAME, "recipe": wanted._asdict()}
    elif wanted is not None:
        raise ValueError(
            f"{source} is quantised already, so it takes no weights={weights!r}. To change its "
            "format, load it, and call dequantize() and then accelerate()"
        )
    else:
        checkpoints.method_of(scheme)  # An unknown one is refused before any weight is downloaded.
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
