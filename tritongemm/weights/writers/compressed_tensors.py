"""compressed-tensors' layout, for every format but NF4."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.weights.checkpoints.compressed_tensors import SIGNATURE
from tritongemm.weights.format import join_nibbles
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.fp8 import E4M3
from tritongemm.weights.plain import PlainWeight
from tritongemm.weights.writers.entry import Entry, NotHeldError, Role, Written, keyed

Scheme = dict[str, Any]  # The `weights` of one of the config's groups.

# What it calls the way in which each of our formats is stored.
STORED_AS = {
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
# The zero point that a symmetric scheme implies. Our int4 counts from 0, and our int8 is signed.
SYMMETRIC_ZERO = {"int4": 8, "int8": 0}
# Its scheme for our `activations="fp8"`.
FP8_BY_TOKEN = {
    "num_bits": 8,
    "type": "float",
    "strategy": "token",
    "dynamic": True,
    "symmetric": True,
}


def write(entries: Sequence[Entry], dense: list[str]) -> Written:
    """Write the entries, with one of the config's groups for each scheme that they use."""
    tensors: dict[str, Tensor] = {}
    members = defaultdict(list)  # The entries of each group, by the group's JSON.
    expert_schemes: list[Scheme] = []
    for entry in entries:
        layers = entry.layers()
        try:
            scheme = _scheme(layers.values())
            if entry.role is Role.EXPERTS:
                expert_schemes.append(scheme)
                _check_experts(entry.format, scheme, first=expert_schemes[0])
            for name, weight in layers.items():
                tensors |= keyed(f"{name}.", _tensors(weight, scheme))
        except NotHeldError as error:
            raise NotHeldError(f"{entry.name}: compressed-tensors' layout {error}") from None
        group = {
            "format": STORED_AS[entry.format],
            "weights": scheme,
            "input_activations": FP8_BY_TOKEN if entry.activations else None,
        }
        members[json.dumps(group)].append(entry)

    groups = _with_targets(members)
    formats = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": dense,
    }
    return Written(tensors, config | SIGNATURE)


def _check_experts(format: str, scheme: Scheme, *, first: Scheme) -> None:
    """Refuse experts that transformers could decode to other values without an error.

    It leaves out their global scales, and decodes all of a model's experts by one group's scheme.
    """
    if FORMATS[format].has_global_scale:
        raise NotHeldError(
            f"loses the global scales of {format} experts in transformers. They can be saved if "
            f"every other quantised layer is {format} too"
        )
    if any(scheme[key] != first[key] for key in ("type", "num_bits", "symmetric")):
        raise NotHeldError(
            "is misread by transformers if a model's experts differ in their format, or in "
            "whether they have zero points"
        )


def _with_targets(members: dict[str, list[Entry]]) -> list[dict[str, Any]]:
    """Return the config's groups, each with the `targets` that select its layers.

    The largest group selects by class and the others by name, which counts for more. It comes last,
    since compressed-tensors warns of each name that follows a class which also matches it.
    """
    *smaller, largest = sorted(members, key=lambda text: len(members[text]))
    targets = {text: [name for x in members[text] for name in x.targets] for text in smaller}
    # Among several groups, transformers finds that of the experts only by their patterns.
    experts = [x for x in members[largest] if x.role is Role.EXPERTS and smaller]
    targets[largest] = [*(pattern for x in experts for pattern in x.targets), "Linear"]
    return [json.loads(text) | {"targets": list(dict.fromkeys(x))} for text, x in targets.items()]


def _scheme(layers: Collection[PlainWeight]) -> Scheme:
    """Find the plainest scheme that holds all the layers of one parameter."""
    first = next(iter(layers))
    format, size, k = first.format, first.group_size, first.codes.shape[-1]
    if any(x.order is not None for x in layers):
        raise NotHeldError("no longer has act-order, whose groups are scattered")
    if any((x.format, x.group_size) != (format, size) for x in layers):
        raise NotHeldError("has one scheme for a layer's experts, but these differ")
    scheme = {
        "num_bits": FORMATS[format].bits,
        "type": "int" if format in SYMMETRIC_ZERO else "float",
        "symmetric": all(_is_symmetric(x) for x in layers),
        "dynamic": False,
    }
    if FORMATS[format].has_fixed_groups:
        strategy = "tensor_group" if FORMATS[format].has_global_scale else "group"
        scale_dtype = str(first.scales.dtype)
        return scheme | {"strategy": strategy, "group_size": size, "scale_dtype": scale_dtype}
    # A row that is just one usual group stays a group, so that it shares the other layers' scheme.
    if size == k != FORMATS[format].group_size:
        return scheme | {"strategy": "channel"}
    if format == "fp8":
        rows = size if all(_has_square_blocks(x) for x in layers) else 1
        if rows > 1 or k % size:
            return scheme | {"strategy": "block", "block_structure": [rows, size]}
    if k % size:
        raise NotHeldError(f"needs groups that divide K = {k}, not {size}")
    return scheme | {"strategy": "group", "group_size": size}


def _is_symmetric(weight: PlainWeight) -> bool:
    """Whether the weight has only the zero point that a symmetric scheme implies."""
    zero = SYMMETRIC_ZERO.get(weight.format, 0)
    return weight.zeros is None or bool((weight.zeros == zero).all())


def _has_square_blocks(weight: PlainWeight) -> bool:
    """Whether as many rows as columns share each scale, as in DeepSeek's checkpoints."""
    shared = weight.scales[:: weight.group_size].repeat_interleave(weight.group_size, 0)
    return shared[: len(weight.scales)].equal(weight.scales)


def _tensors(weight: PlainWeight, scheme: Scheme) -> dict[str, Tensor]:
    if scheme["type"] == "int":
        return _packed_integers(weight, scheme)
    if weight.format == "fp8":
        rows, _ = scheme.get("block_structure", (1, None))
        return {"weight": weight.codes.view(E4M3), "weight_scale": weight.scales[::rows]}
    tensors = {"weight_packed": join_nibbles(weight.codes), "weight_scale": weight.scales}
    if weight.global_scale is not None:
        divisor = 1 / weight.global_scale
        if not (divisor.isfinite() and (1 / divisor).equal(weight.global_scale)):
            raise NotHeldError("divides by a global scale, and this one has no exact reciprocal")
        tensors["weight_global_scale"] = divisor.reshape(1)
    return tensors


def _packed_integers(weight: PlainWeight, scheme: Scheme) -> dict[str, Tensor]:
    """Pack integers into int32 words: codes along K, and zero points along N, both from 0 up."""
    bits = scheme["num_bits"]
    offset = 2 ** (bits - 1) - SYMMETRIC_ZERO[weight.format]
    tensors = {
        "weight_packed": _words(weight.codes + offset, bits),  # int8's codes wrap around.
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not scheme["symmetric"]:
        assert weight.zeros is not None
        zeros = weight.zeros + offset
        if zeros.max() >= 2**bits:
            raise NotHeldError(f"has no zero point of {2**bits}")
        tensors["weight_zero_point"] = _words(zeros.T.to(torch.uint8), bits).T
    return tensors


def _words(fields: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 fields into int32 words, the first field lowest."""
    fields = F.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    data = join_nibbles(fields) if bits == 4 else fields
    return data.flatten().view(torch.int32).view(len(fields), -1)
