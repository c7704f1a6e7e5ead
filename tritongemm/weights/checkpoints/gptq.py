"""GPTQ: integers packed along K, with the zero points packed along N."""

import torch
from torch import Tensor

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.checkpoints.settings import (
    Config,
    choice,
    group_size,
    is_by_gptqmodel,
    setting,
)
from tritongemm.weights.checkpoints.unpacking import from_unsigned, in_group_order, unpack
from tritongemm.weights.plain import PlainWeight

ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}  # A word of zero points, by their bits.


def read(layer: Layer, config: Config) -> PlainWeight:
    bits = choice(config, "bits", "w_bit", "wbits", among=(4, 8))
    format = choice(
        config, "checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq"
    )
    choice(config, "is_marlin_format", among=(False,), default=False)

    codes = unpack(layer.take("qweight", torch.int32, ranks=[2]).T, bits)
    n, k = codes.shape
    size = group_size(config, "group_size", "q_group_size", k=k)
    scales = layer.take("scales", *FLOATS, shape=(k // size, n)).T
    packed_zeros = layer.take("qzeros", torch.int32, shape=(k // size, ceil_div(n * bits, 32)))
    if format == "gptq":
        zeros = _first_format_zeros(packed_zeros, bits, config)[:, :n].T
    else:
        zeros = unpack(packed_zeros, bits)[:, :n].T

    middle = 2 ** (bits - 1)
    if config.get("sym") and any((zeros == middle + error).all() for error in (-1, 1)):
        raise ValueError(
            f"the config says sym and checkpoint_format = {format!r},"
            " but the zero points are off by one, as those of the other format would be"
        )
    weight = from_unsigned(codes, scales=scales, zeros=zeros, bits=bits, group_size=size)
    if "g_idx" in layer or (setting(config, "desc_act", default=False) and size < k):
        return in_group_order(weight, layer.take("g_idx", torch.int32, torch.int64, shape=[k]))
    return weight


def _first_format_zeros(words: Tensor, bits: int, config: Config) -> Tensor:
    """Unpack the zero points of GPTQ's first format, which stores each of them less one.

    Its writers differ on a zero point of 0. GPTQModel subtracts from the whole word, so a 0 borrows
    from the next field, and adding to the whole word undoes that. AutoGPTQ ORs a -1 into the word,
    which fills that field and all those above it, and its loader adds to each field by itself.
    auto-round stores a 0 as if it were a 1, so that it never fills a field, and both ways of
    reading agree.
    """
    largest = 2**bits - 1
    stored = unpack(words, bits)
    is_full = (stored == largest).unflatten(-1, (-1, 32 // bits))
    could_be_autogptq = (is_full[..., 1:] >= is_full[..., :-1]).all()
    if could_be_autogptq and not is_by_gptqmodel(config):
        return (stored + 1) & largest
    return unpack(words + ONE_IN_EACH_FIELD[bits], bits)
