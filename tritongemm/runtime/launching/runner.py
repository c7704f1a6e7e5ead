"""The Python runner: it fills in a linked program's parameters, and launches it."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_double, c_uint64, c_void_p
from typing import Any

import torch

from tritongemm.compat import cuda
from tritongemm.runtime.launching import driver, linking
from tritongemm.runtime.launching.linking import LinkedLaunch, LinkedProgram, PairOutOfReachError


class _Launch:
    """The memory that the driver reads a launch from."""

    def __init__(self, linked: LinkedLaunch) -> None:
        self._linked, count = linked, len(linked.slots)
        self._slots = (c_uint64 * count)(*linked.slots)
        self._slots_as_floats = (c_double * count).from_buffer(self._slots)
        start = ctypes.addressof(self._slots)
        self._parameters = (c_void_p * count)(*range(start, start + 8 * count, 8))
        self._config = driver.launch_config(
            linked.blocks, linked.threads, linked.shared_bytes, linked.is_dependent
        )
        self._arguments = ctypes.byref(self._config), c_void_p(linked.function), self._parameters
        self._encoded: dict[int, Any] = {}  # Keeps alive what `_parameters` points to.

    def fill(self, addresses: list[int], numbers: Sequence[float]) -> None:
        """Write one call's addresses and numbers into the parameters."""
        linked, slots = self._linked, self._slots
        for slot, (position, offset) in linked.pointers:
            slots[slot] = addresses[position] + offset
        for slot, position in linked.numbers:
            self._slots_as_floats[slot] = numbers[position]
        for slot, (position, offset), other in linked.comparisons:
            slots[slot] = addresses[position] + offset < addresses[other.position] + other.offset
        for slot, (position, offset), tensor_map, second in linked.descriptors:
            address = addresses[position] + offset
            if second:
                second_address = addresses[second.position] + second.offset
                distance = abs(second_address - address)
                if not 0 < distance < linking.MAX_STRIDE_BYTES:
                    raise PairOutOfReachError(position, second.position)
                address = min(address, second_address)
                strides = *tensor_map.stride_bytes[:-1], distance
                tensor_map = tensor_map._replace(stride_bytes=strides)
            self._encoded[slot] = encoded = driver.encode(tensor_map, address)
            self._parameters[slot] = ctypes.addressof(encoded)

    def start(self, stream: int | None) -> None:
        self._config.stream = stream
        if status := driver.library().cuLaunchKernelEx(*self._arguments, None):
            driver.check(status)


class LoadedProgram:
    """A program whose binaries are on the GPU. It is called with a call's tensors and numbers."""

    def __init__(self, linked: LinkedProgram) -> None:
        self.linked, self.names = linked, [launch.name for launch in linked.launches]
        self._launches = [_Launch(launch) for launch in linked.launches]
        device = torch.device("cuda", linked.device_index)
        self._allocate = cuda.allocator((linked.workspace_bytes,), torch.uint8, device)
        self._lock = threading.Lock()

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[float]) -> None:
        """Launch the program on the current stream. Its GPU must be current."""
        stream = cuda.current_stream(self.linked.device_index)
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        if self.linked.workspace_bytes:
            workspace = self._allocate()
            addresses.append(workspace.data_ptr())
        with self._lock:
            for launch in self._launches:  # All are filled first, so that an error launches none.
                launch.fill(addresses, numbers)
            for launch in self._launches:
                launch.start(stream)
