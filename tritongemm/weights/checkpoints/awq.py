"""AWQ's GEMM layout: codes and zero points are both packed along N, and shuffled in each word."""

import torch
from torch import Tensor

from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.checkpoints.settings import Config, choice, group_size, setting
from tritongemm.weights.checkpoints.unpacking import unpack
from tritongemm.weights.plain import PlainWeight


def read(layer: Layer, config: Config) -> PlainWeight:
    choice(config, "bits", "w_bit", "wbits", among=(4,))
    layout = setting(config, "checkpoint_format", default="gemm")  # GPTQModel's older spelling.
    choice(config, "version", "format", among=("gemm",), default=layout)
    if setting(config, "backend", default="autoawq") == "llm-awq":
        raise ValueError("backend = 'llm-awq' is not supported: it packs the codes in another way")

    codes = _unshuffle(layer.take("qweight", torch.int32, ranks=[2]))
    n, k = codes.shape
    size = group_size(config, "group_size", "q_group_size", k=k)
    scales = layer.take("scales", *FLOATS, shape=(k // size, n)).T
    zeros = _unshuffle(layer.take("qzeros", torch.int32, shape=(k // size, n // 8)))
    return PlainWeight("int4", codes, scales, size, zeros=zeros)


def _unshuffle(words: Tensor) -> Tensor:
    """Unpack (lines, N / 8) words into (N, lines) fields.

    A word holds the outputs 0, 2, 4, 6, then 1, 3, 5, 7.
    """
    by_parity = unpack(words, bits=4).view(len(words), -1, 2, 4)
    return by_parity.mT.flatten(1).T.contiguous()
