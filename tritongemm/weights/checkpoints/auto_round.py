"""auto-round's own format: GPTQ's or AWQ's tensors, with a config that says which."""

from dataclasses import replace

import torch

from tritongemm.weights.checkpoints import awq, gptq
from tritongemm.weights.checkpoints.layer import Layer
from tritongemm.weights.checkpoints.settings import Config, choice, matches, section, setting
from tritongemm.weights.plain import PlainWeight

# The values of `packing_format` that its loader knows, for integers.
ZEROS_LESS_ONE = "auto_round:auto_gptq", "auto_round:gptq", "auto"
ZEROS_AS_THEY_ARE = "auto_round", "auto_round:gptqmodel"
AS_AWQ = "auto_round:auto_awq", "auto_round:awq"


def read(layer: Layer, config: Config) -> PlainWeight:
    packing = choice(config, "packing_format", among=ZEROS_LESS_ONE + ZEROS_AS_THEY_ARE + AS_AWQ)
    config = {**config, **_own_settings(config, layer.name)}
    choice(config, "data_type", among=("int", "int_sym", "int_asym"), default="int")
    sizes = {key: setting(config, key) for key in ("bits", "group_size")}
    if packing in AS_AWQ:
        return awq.read(layer, sizes)
    weight = gptq.read(layer, sizes | {"checkpoint_format": "gptq_v2"})
    if packing in ZEROS_AS_THEY_ARE:
        return weight
    # Its loader adds one to each field after unpacking, so nothing wraps around or carries over.
    stored = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
    return replace(weight, zeros=stored.to(torch.int16) + 1)


def _own_settings(config: Config, name: str) -> Config:
    """Return what `extra_config` sets for this layer, by its name or else by a pattern."""
    extra = section(config, "extra_config")
    if extra and not name:
        raise ValueError("the config's `extra_config` goes by layer: give the tensors' whole names")
    patterns = (x for x in extra if "*" in x and matches(x, name, source="extra_config"))
    key = name if name in extra else next(patterns, name)
    return {field: x for field, x in section(extra, key).items() if x is not None}
