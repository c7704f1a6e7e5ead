"""The arguments of a layer of experts, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dynamo
from tritongemm.dispatch import checks
from tritongemm.dispatch.results import MAX_GROUPS

NAME = "moe"
INDEX_DTYPES = torch.int32, torch.int64


class Gate(NamedTuple):
    """What lies between the two products. A call of the operator ends with these fields."""

    formula: str  # The text of a formula of one head, or of two.
    numbers: tuple[float, ...]
    pairing: str | None  # How the first product's columns make two heads, if they do.


class Layer(NamedTuple):
    """The tensors of one call, under `moe`'s names. A call of the operator starts with these."""

    input: Tensor
    gate_up_weight: Tensor
    down_weight: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    is_transposed: bool = False  # An expert's matrices are stored as inputs × outputs.

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:-1]

    @property
    def experts(self) -> int:
        return self.down_weight.shape[0]

    def as_operand(self, weight: Tensor) -> Tensor:
        """Return a stack of weights as inputs × outputs."""
        return weight if self.is_transposed else weight.mT


def check(layer: Layer, heads: int) -> None:
    """Raise an error that names the argument at fault. `heads` is 2 for gated experts, or 1."""
    named = dict(zip(Layer._fields, layer.tensors, strict=False))
    for name, x in named.items():
        if not (isinstance(x, Tensor) or (x is None and name.endswith("bias"))):
            raise TypeError(f"{NAME}: {name} must be a Tensor, not {type(x).__name__}")
        if x is not None and (x.layout != torch.strided or x.is_nested):
            raise RuntimeError(f"{NAME}: {name} cannot be sparse or nested")
        if x is not None and x.device != layer.input.device:
            devices = f"input is on {layer.input.device} and {name} on {x.device}"
            raise RuntimeError(f"{NAME}: expected all tensors on the same device, but {devices}")
        dtypes = INDEX_DTYPES if name == "top_k_index" else checks.FLOATS
        if x is not None and x.dtype not in dtypes:
            raise RuntimeError(f"{NAME}: {name} must be one of {dtypes}, not {x.dtype}")
        if name.endswith("weight") and x is not None and x.dim() != 3:
            raise RuntimeError(f"{NAME}: {name} must be 3-D, not {tuple(x.shape)}")
    _check_shapes(layer, heads)


def _check_shapes(layer: Layer, heads: int) -> None:
    input, index, down = layer.input, layer.top_k_index, layer.down_weight
    if not (input.dim() and index.dim()):
        raise RuntimeError(f"{NAME}: input and top_k_index must be at least 1-D")
    count, width, inner = down.shape
    width, inner = (inner, width) if layer.is_transposed else (width, inner)
    up = (width, heads * inner) if layer.is_transposed else (heads * inner, width)
    for name, x, shape, source in (
        ("gate_up_weight", layer.gate_up_weight, (count, *up), "down_weight"),
        ("input", input, (*input.shape[:-1], width), "down_weight"),
        ("top_k_index", index, (*input.shape[:-1], index.shape[-1]), "input"),
        ("top_k_weights", layer.top_k_weights, tuple(index.shape), "top_k_index"),
        ("gate_up_bias", layer.gate_up_bias, (count, heads * inner), "down_weight"),
        ("down_bias", layer.down_bias, (count, width), "down_weight"),
    ):
        if x is not None and dynamo.shapes_differ(tuple(x.shape), shape):
            given = tuple(getattr(layer, source).shape)
            raise RuntimeError(
                f"{NAME}: {name} must have the shape {shape}, since {source} has {given}, "
                f"but it has {tuple(x.shape)}"
            )
    if not 1 <= count <= MAX_GROUPS:
        raise RuntimeError(f"{NAME}: there must be 1 to {MAX_GROUPS} experts, not {count}")


def check_dtypes(layer: Layer) -> None:
    """Compare the operands' dtypes, once autocast has had its say."""
    for name, x in ("gate_up_weight", layer.gate_up_weight), ("down_weight", layer.down_weight):
        if x.dtype != layer.input.dtype and not checks.is_quantized(x):
            raise RuntimeError(f"{NAME}: input is {layer.input.dtype}, but {name} is {x.dtype}")
