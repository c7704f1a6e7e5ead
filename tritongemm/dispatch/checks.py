"""Checks of single arguments, with torch's exception types. None reads a tensor's data."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.formulas.operators import ACTIVATIONS
from tritongemm.runtime.call import NoKernelError
from tritongemm.runtime.settings import ONLY_LAYERS_TAKE_FP8, PRECISIONS

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALED_DTYPES = (*HALVES, torch.float32)  # Of a scaled product's result and bias.

quantized_types: set[type] = set()  # `wiring.py` adds `QuantizedWeight`, from a higher layer.


def is_quantized(x: Any) -> bool:
    return type(x) in quantized_types


def tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a Tensor, not {type(x).__name__}")


def tensors(name: str, a: Any, b: Any, *optional: Any) -> None:
    """Check that the arguments are dense tensors on one device. The optional ones may be None."""
    given = [a, b, *[x for x in optional if x is not None]]
    for x in given:
        tensor(name, x)
    if any(x.layout != torch.strided or x.is_nested for x in given):
        raise NoKernelError(f"{name}: no kernel for sparse or nested tensors")
    for x in given:
        if x.device != a.device:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, "
                f"but found {a.device} and {x.device}"
            )


def precision(name: str, value: Any, *, takes_fp8: bool = False) -> None:
    choices = (*PRECISIONS, "fp8") if takes_fp8 else PRECISIONS
    if value is not None and value not in choices:
        advice = ONLY_LAYERS_TAKE_FP8 if value == "fp8" else ""
        raise ValueError(f"{name}: precision must be one of {choices}, not {value!r}{advice}")


def activation(name: str, value: Any, optional: bool = True) -> None:
    if not (value is None and optional) and value not in ACTIVATIONS:
        raise ValueError(f"{name}: activation must be one of {ACTIVATIONS}, not {value!r}")


def subclasses(name: str, args: Iterable[Any]) -> list[type]:
    """Return the tensors' unusual types, and refuse one that has its own `F.linear`."""
    found = [type(x) for x in args if isinstance(x, Tensor)]
    found = [kind for kind in found if kind not in dispatcher.PLAIN_TYPES]
    for kind in found:
        if dispatcher.overrides_torch_functions(kind):
            raise NoKernelError(f"{name}: no kernel for the tensor subclass {kind.__name__}")
    return list(found)


def raise_if_refusal(name: str, subclasses: list[type], error: Exception) -> None:
    """Raise NoKernelError if this is how a subclass says that it does not know our operator."""
    if subclasses and (isinstance(error, NotImplementedError) or "tritongemm." in str(error)):
        cause = f"{name}: no kernel for the tensor subclass {subclasses[0].__name__} ({error})"
        raise NoKernelError(cause) from None


def same_dtype(name: str, a: Tensor, b: Tensor) -> None:
    """Check that the operands have one dtype. A quantised b passes, since it is decoded to a's."""
    if a.dtype != b.dtype and not is_quantized(b):
        raise RuntimeError(f"{name}: the operands' dtypes {a.dtype} and {b.dtype} differ")


def is_float(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise NoKernelError(f"{name}: no kernel for {x.dtype}")


def no_derivative(name: str, args: Iterable[Any]) -> None:
    """Raise if a derivative is wanted of a function that has none."""
    if any(dispatcher.is_tracked(x) for x in args if isinstance(x, Tensor)):
        raise RuntimeError(
            f"{name}: it has no derivative, but an argument requires grad; "
            "use torch.no_grad(), or detach the argument"
        )


def broadcasts(x: Tensor, shape: Sequence[int]) -> bool:
    return x.dim() <= len(shape) and not any(
        x.shape[dim] != shape[dim] and x.shape[dim] != 1 for dim in range(-x.dim(), 0)
    )


class Shapes:
    """The shapes of a product's operands. `b_is_weight` says that the user gave b's transpose."""

    def __init__(
        self, name: str, a: Sequence[int], b: Sequence[int], b_is_weight: bool = False
    ) -> None:
        self.name, self.a, self.b, self.b_is_weight = name, tuple(a), tuple(b), b_is_weight

    def mismatch(self, cause: str) -> RuntimeError:
        right = f"the transpose of a {self.b[::-1]} weight" if self.b_is_weight else str(self.b)
        return RuntimeError(f"{self.name}: cannot multiply {self.a} by {right}: {cause}")

    def product(self, ranks: tuple[int, int] | None = None) -> tuple[int, ...]:
        """Return `torch.matmul`'s shape. `ranks` demands those ranks, and equal batches."""
        if ranks and (len(self.a), len(self.b)) != ranks:
            left, right = ranks
            wanted = (
                f"both must be {left}-D"
                if left == right
                else f"they must be {left}-D and {right}-D"
            )
            raise self.mismatch(wanted)
        matrix = self.matrix()
        return *self.batch(exactly=ranks is not None), *matrix

    def matrix(self) -> tuple[int, ...]:
        """Return the product's rows and columns, without either if its operand is a vector."""
        a, b = self.a, self.b
        if not (a and b):
            raise self.mismatch("both must be at least 1-D")
        inner = b[-2 if len(b) > 1 else 0]
        if a[-1] != inner:
            raise self.mismatch(f"the inner sizes {a[-1]} and {inner} differ")
        return *a[-2:-1], *(b[-1:] if len(b) > 1 else ())

    def batch(self, exactly: bool) -> list[int]:
        """Return the batch sizes, which are broadcast unless they must match `exactly`."""
        batch, other = list(self.a[:-2]), list(self.b[:-2])
        if len(batch) < len(other):
            batch, other = other, batch
        for dim in range(-len(other), 0):
            if batch[dim] != other[dim]:
                if exactly or (batch[dim] != 1 and other[dim] != 1):
                    raise self.mismatch(f"the batch sizes {batch[dim]} and {other[dim]} differ")
                batch[dim] *= other[dim]
        return batch
