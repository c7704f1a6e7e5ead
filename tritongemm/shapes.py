"""The shape of a call's result, or the error that says why it has none."""

from torch import Tensor

from tritongemm.call import Call
from tritongemm.problem import SCALE_BLOCK, ceil_div

RAGGED = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}  # What the offsets divide, by the operands' ranks.
MAX_GROUPS = 4096  # Each block holds the groups' ends in registers.
_RANKS = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3, "scaled_mm": 2}


def result(call: Call) -> tuple[int, ...]:
    name, a, b, extras = call[:4]
    rank = _RANKS.get(name)
    if rank and not a.dim() == b.dim() == rank:
        raise _mismatch(call, f"both must be {rank}-D")
    if a.dim() == 0 or b.dim() == 0:
        raise _mismatch(call, "both must be at least 1-D")
    inner = b.shape[-2 if b.dim() > 1 else 0]
    if a.shape[-1] != inner:
        raise _mismatch(call, f"the inner sizes {a.shape[-1]} and {inner} differ")
    if name == "grouped_mm" or extras.offsets is not None:
        batch = _groups(call)
    else:
        batch = _broadcast_batch(call, exactly=rank is not None)
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))

    for x in extras.bias, extras.residual:
        if x is not None and not _broadcasts(x, shape):
            raise RuntimeError(f"{name}: cannot add {tuple(x.shape)} to a product of shape {shape}")
    if extras.up is not None and (extras.up.shape != b.shape or b.dim() != 2):
        weights = f"{tuple(b.shape[::-1])} and {tuple(extras.up.shape[::-1])}"
        raise RuntimeError(f"{name}: the weights must be 2-D and of one shape, not {weights}")
    has_block_scales(call)  # Raises for scales that fit no scaling.
    return shape


def _mismatch(call: Call, cause: str) -> RuntimeError:
    right = str(tuple(call.b.shape))
    if call.name in ("linear", "gated_linear"):
        right = f"the transpose of a {tuple(call.b.shape[::-1])} weight"
    return RuntimeError(f"{call.name}: cannot multiply {tuple(call.a.shape)} by {right}: {cause}")


def _broadcasts(x: Tensor, shape: tuple[int, ...]) -> bool:
    return x.dim() <= len(shape) and not any(
        x.shape[dim] != shape[dim] and x.shape[dim] != 1 for dim in range(-x.dim(), 0)
    )


def _broadcast_batch(call: Call, exactly: bool) -> list[int]:
    batch, other = list(call.a.shape[:-2]), list(call.b.shape[:-2])
    if len(batch) < len(other):
        batch, other = other, batch
    for dim in range(-len(other), 0):
        if batch[dim] != other[dim]:
            if exactly or (batch[dim] != 1 and other[dim] != 1):
                raise _mismatch(call, f"the batch sizes {batch[dim]} and {other[dim]} differ")
            batch[dim] *= other[dim]
    return batch


def _groups(call: Call) -> list[int]:
    """The batch of a grouped product's result."""
    a, b, offsets = call.a, call.b, call.extras.offsets
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise _mismatch(call, "each must be 2-D or 3-D")
    if (offsets is None) != (a.dim() == b.dim() == 3):
        raise _mismatch(call, "offs must be given if one of them is 2-D, and only then")
    if offsets is None:
        return _broadcast_batch(call, exactly=True)
    if offsets.dim() != 1 or not 1 <= offsets.shape[0] <= MAX_GROUPS:
        raise _mismatch(call, f"offs must list 1 to {MAX_GROUPS} ends, not {tuple(offsets.shape)}")
    for x in a, b:
        if x.dim() == 3 and x.shape[0] != offsets.shape[0]:
            raise _mismatch(call, f"offs has {offsets.shape[0]} groups, not {x.shape[0]}")
    return [offsets.shape[0]] if a.dim() == b.dim() else []


def has_block_scales(call: Call) -> bool:
    """False for no scales, and for those of a whole tensor, row or column."""
    scale_a, scale_b = call.extras.scale_a, call.extras.scale_b
    if scale_a is None or scale_b is None:
        return False
    (m, k), n = call.a.shape, call.b.shape[1]
    pairs = (scale_a, (m, 1)), (scale_b, (1, n))
    if all(x.shape == lines or (x.dim() <= 2 and x.numel() == 1) for x, lines in pairs):
        return False
    depth, width = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
    if scale_a.shape == (m, depth) and scale_b.shape == (depth, width):
        return True
    raise _mismatch(
        call,
        f"scales of shapes {tuple(scale_a.shape)} and {tuple(scale_b.shape)} fit no scaling. Each "
        f"may be one number; or {(m, 1)} for rows and {(1, n)} for columns; or together "
        f"{(m, depth)} and {(depth, width)} for blocks",
    )
