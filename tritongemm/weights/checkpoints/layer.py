"""The tensors of one layer of a checkpoint, and their names."""

import copy
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

FLOATS = torch.float16, torch.bfloat16, torch.float32
# These are for quantising activations and the KV cache. We leave both as they are.
ACTIVATION_SCALES = frozenset(
    {
        "activation_scale",
        "input_global_scale",
        "input_scale",
        "input_scale_ub",
        "input_zero_point",
        "output_scale",
        "output_zero_point",
        "k_scale",
        "q_scale",
        "v_scale",
        "kv_scale",
    }
)
# A stack of experts is a parameter and not a module, so its parts follow an underscore.
STACKED = re.compile(r"((?:.*\.)?(?:gate_up|up|down)_proj)(?:_(\w+))?")
STACKED_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}
# bitsandbytes puts its tensors under the weight: `weight.absmax`, `weight.quant_state.*`.
UNDER_WEIGHT = re.compile(r"(?:(.*?)\.)??(?:weight\.)?(quant_state\.\w+|\w*absmax|\w*quant_map)")


def split(key: str) -> tuple[str, str]:
    """Split a key into its layer and its part: "mlp.up.qweight" gives ("mlp.up", "qweight")."""
    if match := STACKED.fullmatch(key):
        return match[1], STACKED_PARTS.get(match[2], match[2])
    if match := UNDER_WEIGHT.fullmatch(key):
        return match[1] or "", match[2]
    layer, _, part = key.rpartition(".")
    return layer, part


class Layer:
    """One layer's tensors, by the names of their parts.

    A reader takes each tensor out as it uses it, so that one which it does not know is noticed.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        names = sorted({split(key)[0] for key in tensors})
        if len(names) > 1:
            raise ValueError(f"the tensors are of more than one layer: {names[0]!r}, {names[1]!r}")
        self.name = names[0] if names else ""
        self._parts = {split(key)[1]: tensor for key, tensor in tensors.items()}
        self._given = sorted(self._parts)

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def copy(self) -> "Layer":
        """Return a layer of the same tensors, from which a reader can take on trial."""
        other = copy.copy(self)
        other._parts = dict(self._parts)
        return other

    def take(
        self,
        part: str,
        *dtypes: torch.dtype,
        shape: Sequence[int] | None = None,
        ranks: Sequence[int] | None = None,
    ) -> Tensor:
        """Remove a tensor and return it. Raises ValueError unless it has such a dtype and shape."""
        if part not in self:
            raise ValueError(f"{part} is missing. The layer has {self._given}")
        tensor = self._parts.pop(part)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{part} must be a tensor, not {type(tensor).__name__}")
        found = tuple(tensor.shape)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{part} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if ranks is not None and (tensor.dim() not in ranks or not tensor.numel()):
            expected = " or ".join(f"{rank}-D" for rank in ranks)
            raise ValueError(f"{part} has the shape {found}, but must be {expected} and not empty")
        if shape is not None and found != tuple(shape):
            raise ValueError(
                f"{part} has the shape {found},"
                f" but the config and the other tensors call for {tuple(shape)}"
            )
        return tensor.detach()

    def allow_sides_of_one(self, part: str, shape: Sequence[int]) -> None:
        """Give a tensor this shape, if its own differs only by sides of 1."""
        x = self._parts.get(part)
        if isinstance(x, Tensor) and [*x.squeeze().shape] == [side for side in shape if side != 1]:
            self._parts[part] = x.reshape(shape)

    def take_one_each(self, part: str, *dtypes: torch.dtype, experts: torch.Size) -> Tensor:
        """Take a tensor with one number for each matrix, which may have extra sides of 1."""
        tensor = self.take(part, *dtypes)
        if tensor.numel() != experts.numel():
            raise ValueError(
                f"{part} has the shape {tuple(tensor.shape)},"
                " but the config calls for one number for each matrix"
            )
        return tensor.reshape(experts)

    def check_all_taken(self) -> None:
        """Refuse any tensor that is left, unless it has no bearing on the weight's values."""
        if unknown := sorted(self._parts.keys() - ACTIVATION_SCALES - {"bias"}):
            raise ValueError(f"{unknown[0]} is no part of this scheme, and may change the values")
