"""Runs a program in Triton's interpreter."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tritongemm.compat import interpreter
from tritongemm.runtime.launching import linking
from tritongemm.spec.layout import Address
from tritongemm.spec.program import Descriptor, Integer, IsBelow, Number, Pointer, Program
from tritongemm.spec.sizes import VECTOR_BYTES


class InterpretedProgram:
    def __init__(self, program: Program) -> None:
        self.program, self.names = program, [launch.function.__name__ for launch in program]
        self._places = linking.Places()
        for x in (x for launch in program for x in linking.leaves(launch)):
            if isinstance(x, Pointer | Descriptor):
                self._places(x.address)

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[float]) -> None:
        if size := self._places.workspace_bytes:
            tensors = [*tensors, tensors[-1].new_empty(size, dtype=torch.uint8)]
        arguments = [
            {name: self._value(x, tensors, numbers) for name, x in launch.arguments.items()}
            for launch in self.program
        ]
        for launch, values in zip(self.program, arguments, strict=True):
            interpreter.run(launch.function, launch.blocks, values)

    def _value(self, x: Any, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Any:
        """Return what the interpreter takes for one argument of a launch."""

        def at(address: Address, dtype: torch.dtype = torch.uint8) -> Tensor:
            position, offset = self._places(address)
            whole = tensors[position]
            start = (whole.storage_offset() * whole.itemsize + offset) // dtype.itemsize
            storage = whole.untyped_storage()
            size = min(storage.nbytes(), 1)
            return whole.new_empty(0, dtype=dtype).set_(
                storage, start if size else 0, (size,), (1,)
            )

        match x:
            case tuple():
                items = [self._value(item, tensors, numbers) for item in x]
                return getattr(x, "_make", tuple)(items)
            case bool():  # It would become a tensor, as an integer does.
                return tl.constexpr(x)
            case Integer():
                return x.value
            case Number():
                return float(numbers[x.position])
            case IsBelow():
                return int(at(x.address).data_ptr() < at(x.other).data_ptr())
            case Pointer():
                start = at(x.address, x.dtype)
                if x.aligned and start.data_ptr() % VECTOR_BYTES:  # A GPU would fail here too.
                    raise RuntimeError("misaligned address")
                return start
            case Descriptor():
                start, strides = at(x.address, x.dtype), list(x.strides)
                if x.second_address:
                    start, strides[0] = self._pair(x, start, at(x.second_address, x.dtype))
                return TensorDescriptor(start, list(x.shape), strides, list(x.block))
        return x

    def _pair(self, x: Any, first: Tensor, second: Tensor) -> tuple[Tensor, int]:
        """Return the lower of two paired tensors, and the elements from it to the other."""
        distance = second.data_ptr() - first.data_ptr()
        # The interpreter copies each of a GPU's storages to some place on the host.
        stays = first.is_cpu or first.untyped_storage() is second.untyped_storage()
        if not (0 < abs(distance) < linking.MAX_STRIDE_BYTES and stays):
            raise linking.PairOutOfReachError(x.address.buffer, x.second_address.buffer)
        return first if distance > 0 else second, abs(distance) // first.itemsize
