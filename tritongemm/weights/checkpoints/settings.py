"""Looking things up in a checkpoint's `quantization_config`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Config = Mapping[str, Any]

# The settings that GPTQModel's loader lets `dynamic` change for a layer. It ignores all others.
LAYER_SETTINGS = (
    "bits",
    "desc_act",
    "group_size",
    "sym",
    "weight_block_size",
    "weight_scale_method",
    "weight_scale_semantics",
)


def settings_for_layer(config: Config, name: str) -> Config:
    """Return the config with the settings that GPTQModel's `dynamic` gives this layer.

    `dynamic` maps "+:pattern" to settings, and the first match counts. "-:pattern" marks layers
    that were left dense, which their tensors show anyway.
    """
    dynamic = section(config, "dynamic")
    for pattern in dynamic:
        if pattern.startswith("-:"):
            continue
        if not name:
            raise ValueError("the config's `dynamic` goes by layer: give the tensors' whole names")
        if matches(pattern.removeprefix("+:"), name, source="dynamic"):
            own = section(dynamic, pattern)
            return {**config, **{key: own[key] for key in LAYER_SETTINGS if key in own}}
    return config


def section(config: Config, name: str) -> Config:
    """Return a setting that holds further settings, or an empty one if it is absent."""
    found = config.get(name) or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"the config's `{name}` must be a dict, not {found!r}")
    return found


def matches(pattern: str, name: str, *, source: str) -> bool:
    """Whether a layer's name starts with a match of a pattern from the config's key `source`."""
    try:
        return re.match(pattern, name) is not None
    except (re.error, OverflowError) as error:
        raise ValueError(
            f"{pattern!r} in the config's `{source}` is not a regular expression: {error}"
        ) from None


def is_by_gptqmodel(config: Config) -> bool:
    """Whether GPTQModel signed the config, with a `meta.quantizer` such as "gptqmodel:7.7.0"."""
    return "gptqmodel" in str(config.get("meta")).lower()


def setting(config: Config, *spellings: str, default: Any = None) -> Any:
    """Return a setting that may go by several names. It is required unless it has a default.

    A null counts as absent.
    """
    found = {name: config[name] for name in spellings if config.get(name) is not None}
    values = [_normalized(value) for value in found.values()]
    if any(value != values[0] for value in values[1:]):
        raise ValueError(f"the config contradicts itself: {found}")
    if not values and default is None:
        raise ValueError(f"the config has no {spellings[0]}")
    return values[0] if values else default


def _normalized(value: Any) -> Any:
    """Make equal values look equal: "GEMM" becomes "gemm", and 4.0 becomes 4."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.lower() if isinstance(value, str) else value


def choice(config: Config, *spellings: str, among: Sequence[Any], default: Any = None) -> Any:
    """Return a setting, which must be one of the values that we support."""
    value = setting(config, *spellings, default=default)
    if value not in among:
        supported = ", ".join(map(repr, among))
        raise ValueError(f"{spellings[0]} = {value!r} is not supported, only {supported}")
    return value


def group_size(config: Config, *spellings: str, k: int) -> int:
    """Return how many neighbours in a row of `k` share a scale. In a config, -1 is a whole row."""
    size = setting(config, *spellings)
    if not isinstance(size, int) or not (size > 0 or size == -1):
        raise ValueError(f"{spellings[0]} must be a positive integer or -1, not {size!r}")
    if k % size:
        raise ValueError(f"groups of {size} do not divide K = {k}")
    return k if size == -1 else size


def two_sizes(config: Config, name: str) -> tuple[int, int]:
    """Return a setting that counts rows and columns, such as those of a block with one scale."""
    match setting(config, name):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise ValueError(f"{name} must be two positive integers, not {other!r}")
