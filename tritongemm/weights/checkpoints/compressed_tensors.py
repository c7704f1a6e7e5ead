"""compressed-tensors, which llm-compressor writes. Its config gives groups of layers a scheme."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.checkpoints.settings import (
    Config,
    choice,
    group_size,
    matches,
    section,
    setting,
    two_sizes,
)
from tritongemm.weights.checkpoints.unpacking import (
    from_e2m1,
    from_unsigned,
    in_blocks,
    in_group_order,
    unpack,
)
from tritongemm.weights.plain import PlainWeight

# It marks the configs that we write. Only in those do we apply a scheme for the activations.
SIGNATURE = {"producer": "tritongemm"}


def read(layer: Layer, config: Config) -> PlainWeight:
    if section(config, "sparsity_config").get("format", "dense") != "dense":
        raise ValueError("weights that a sparsity_config compresses are not supported")
    if section(config, "moe_sparsity_config").get("method", "prune") != "prune":
        raise ValueError("a moe_sparsity_config that replaces experts is not supported")
    groups = _candidate_groups(config, layer.name)
    group = groups[0] if len(groups) == 1 else _group_that_fits(layer, groups, config)
    return _read_as(layer, group, config)


def activations(layer: Layer, config: Config) -> str | None:
    """Return "fp8" if the layer's group quantises its input, which is all that we write there."""
    group, *_ = _candidate_groups(config, layer.name)
    return "fp8" if group.get("input_activations") else None


def _read_as(layer: Layer, group: Config, config: Config) -> PlainWeight:
    """Read a layer by the scheme of one of the config's groups."""
    format = choice(group, "format", among=tuple(READERS), default=config.get("format"))
    scheme = section(group, "weights")
    if _is_symmetric(scheme) and "weight_zero_point" in layer:
        # Early releases stored them all the same.
        zeros = layer.take("weight_zero_point", torch.int8, torch.float8_e4m3fn)
        if zeros.float().any():
            raise ValueError("the config says symmetric, but weight_zero_point is not zero")
    return READERS[format](layer, scheme)


def _candidate_groups(config: Config, name: str) -> list[Config]:
    """Return the config's groups that may hold the layer of this name.

    A target is a layer's name, "re:" and a pattern, or a class, and they count in that order. A
    checkpoint does not record a layer's class, so each group that targets a class is a candidate.
    """
    groups = list(section(config, "config_groups").values())
    if not all(isinstance(group, Mapping) for group in groups):
        raise ValueError(
            "each of the config_groups must spell out its scheme, and not name a preset"
        )
    groups = [group for group in groups if group.get("weights")]
    if len(groups) == 1:
        return groups
    by_target = {target: group for group in groups for target in setting(group, "targets")}
    if not name and not all(map(_is_class, by_target)):
        raise ValueError("the config_groups go by layer: give the tensors' whole names")
    if name in by_target:
        return [by_target[name]]
    for target in sorted(by_target):
        if target.startswith("re:") and matches(target[3:], name, source="config_groups"):
            return [by_target[target]]
    of_classes = [group for target, group in by_target.items() if _is_class(target)]
    if not of_classes:
        raise ValueError("none of the config_groups quantises this layer's weight")
    return [group for group in groups if group in of_classes]


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _group_that_fits(layer: Layer, groups: list[Config], config: Config) -> Config:
    """Return the group whose scheme calls for exactly the layer's tensors, shapes and dtypes."""
    fits, objections = [], []
    for group in groups:
        trial = layer.copy()
        try:
            weight = _read_as(trial, group, config)
            trial.check_all_taken()
        except ValueError as error:
            objections.append(f"as {' or '.join(group['targets'])}, {error}")
        else:
            fits.append((group, weight))
    if not fits:
        raise ValueError(f"it fits none of the config_groups: {'; '.join(objections)}")
    (group, weight), *others = fits
    # Blocks of different sizes can give the scales one shape, if the last blocks are partial.
    if any(
        x.group_size != weight.group_size or not x.scales.equal(weight.scales) for _, x in others
    ):
        raise ValueError("it fits several of the config_groups, which give it different values")
    return group


def _is_symmetric(scheme: Config) -> bool:
    return choice(scheme, "symmetric", among=(True, False), default=True)


def _packed_integers(layer: Layer, scheme: Config) -> PlainWeight:
    """Read integers that are packed into int32 words: codes along K, and zero points along N.

    Both are signed numbers, which are stored plus half their range.
    """
    choice(scheme, "type", among=("int",), default="int")
    bits = choice(scheme, "num_bits", among=(4, 8))
    n, k = layer.take("weight_shape", torch.int64, torch.int32, shape=[2]).tolist()
    by_row = choice(scheme, "strategy", among=("group", "channel")) == "channel"
    size = k if by_row else group_size(scheme, "group_size", k=k)

    packed = layer.take("weight_packed", torch.int32, shape=(n, ceil_div(k * bits, 32)))
    codes = unpack(packed, bits)[:, :k]
    scales = layer.take("weight_scale", *FLOATS, shape=(n, k // size))
    if _is_symmetric(scheme):
        zeros = codes.new_full(scales.shape, 2 ** (bits - 1))
    else:
        shape = ceil_div(n * bits, 32), k // size
        zeros = unpack(layer.take("weight_zero_point", torch.int32, shape=shape).T, bits)[:, :n].T
    weight = from_unsigned(codes, scales=scales, zeros=zeros, bits=bits, group_size=size)

    # With any other `actorder`, the groups' columns were put back side by side.
    is_scattered = setting(scheme, "actorder", default=False) in (True, "group", "dynamic")
    if is_scattered or "weight_g_idx" in layer:
        groups = layer.take("weight_g_idx", torch.int32, torch.int64, shape=[k])
        return in_group_order(weight, groups)
    return weight


def _bytes(layer: Layer, scheme: Config) -> PlainWeight:
    """Read int8 or fp8 codes, which are stored one in each byte."""
    choice(scheme, "num_bits", among=(8,))
    is_integer = choice(scheme, "type", among=("int", "float"), default="int") == "int"
    codes = layer.take("weight", torch.int8 if is_integer else torch.float8_e4m3fn, ranks=[2])
    k = codes.shape[1]
    match choice(scheme, "strategy", among=("tensor", "channel", "group", "block")):
        case "tensor":
            block = None
        case "channel":
            block = 1, k
        case "group":
            block = 1, group_size(scheme, "group_size", k=k)
        case _:
            block = two_sizes(scheme, "block_structure")
    weight = in_blocks("int8" if is_integer else "fp8", codes, layer, "weight_scale", block)
    if _is_symmetric(scheme):
        return weight
    zeros = layer.take("weight_zero_point", torch.int8, shape=weight.scales.shape)
    return replace(weight, zeros=zeros)


def _nvfp4(layer: Layer, scheme: Config) -> PlainWeight:
    choice(scheme, "group_size", among=(16,))
    packed = layer.take("weight_packed", torch.uint8, ranks=[2])
    divisor = layer.take_one_each("weight_global_scale", *FLOATS, experts=torch.Size())
    if not divisor.isfinite():
        raise ValueError(f"weight_global_scale is {divisor.item()}")
    return from_e2m1("nvfp4", packed, layer, global_scale=1 / divisor.float())


def _mxfp4(layer: Layer, scheme: Config) -> PlainWeight:
    choice(scheme, "group_size", among=(32,))
    return from_e2m1("mxfp4", layer.take("weight_packed", torch.uint8, ranks=[2]), layer)


READERS = {
    "pack-quantized": _packed_integers,
    "int-quantized": _bytes,
    "float-quantized": _bytes,
    "naive-quantized": _bytes,
    "nvfp4-pack-quantized": _nvfp4,
    "mxfp4-pack-quantized": _mxfp4,
}
