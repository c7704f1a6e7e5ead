"""The second check of a replacement: running it against its original, in values and gradients.

A sample can refute a match, but never prove one: a slice that is wider than the sample passes.

The weights are small random ones on the CPU. A model's own may be zeros, which would hide any
difference, or be sharded, or not be loaded yet.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# Errors are relative to a row's largest element. float64's is far under the 1e-4 between the two
# GELUs, but allows for a constant written to ten digits.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4}
# Rows span these powers of ten, so that a clamp shows. Their cubes still fit the dtype.
MAGNITUDES = {torch.float64: (-2, 38), torch.float32: (-2, 6)}


class Sample(Tensor):
    """A tensor on which our functions run their torch references, so a check compiles nothing."""


@contextmanager
def isolated() -> Iterator[None]:
    """Draw the same samples each time, whatever the user's modes, and leave their RNG alone."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        yield


def weight(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cpu", requires_grad=True)


def rows(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Draw an input whose rows run from tiny to huge."""
    x = torch.randn(shape, dtype=dtype, device="cpu")
    scales = torch.logspace(*MAGNITUDES[dtype], x[..., 0].numel(), dtype=dtype, device="cpu")
    return (x * scales.view(*shape[:-1], 1)).requires_grad_()


def agree(
    original: Callable[..., Tensor], replacement: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> bool:
    """Whether both functions give the same values and the same gradients on these inputs."""
    try:
        expected = original(*inputs)
    except Exception:  # It may count on the sizes of its real weights.
        return False
    result = replacement(inputs[0].as_subclass(Sample), *inputs[1:]).as_subclass(Tensor)
    if not _is_close(result, expected) or not expected.requires_grad:
        return False
    change = torch.randn_like(expected)
    leaves = [x for x in inputs if x.requires_grad]
    ours = torch.autograd.grad(result, leaves, change, materialize_grads=True)
    theirs = torch.autograd.grad(expected, leaves, change, materialize_grads=True)
    return all(map(_is_close, ours, theirs))


def _is_close(result: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor):
        return False
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return False
    bound = TOLERANCES[expected.dtype] * expected.abs().amax(-1, keepdim=True)
    return bool(((result - expected).abs() <= bound).all())
