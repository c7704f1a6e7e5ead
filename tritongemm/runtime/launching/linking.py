"""A program in the form that the runners take: each launch's parameters, and what fills them in.

A parameter has a slot of 8 bytes. The driver reads as many of them as the parameter has, and on a
little-endian host those are the low ones.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tritongemm.runtime.launching import driver
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Address, Workspace
from tritongemm.spec.program import Descriptor, Integer, IsBelow, Launch, Number, Pointer, Program
from tritongemm.spec.sizes import ALLOCATION_BYTES, WARP_THREADS, round_up

WORKSPACE = -1  # The one allocation that holds all workspaces is the last of a call's tensors.
MAX_STRIDE_BYTES = 2**40  # A TMA descriptor's strides must be under this.
SMALL_TENSOR_BYTES = 128 << 10  # See `TensorMap.clears_bit_85`.
SCRATCH_POINTERS = 2  # Triton adds them to every kernel's parameters. Ours use neither.


class PairOutOfReachError(Exception):
    """Two tensors that one descriptor must span are too far apart, or at one address."""

    def __init__(self, *positions: int) -> None:
        self.positions: Any = positions


class Place(NamedTuple):
    """An address, as a runner finds it among a call's tensors."""

    position: int  # Which of the call's tensors it is in.
    offset: int  # The bytes from that tensor's start.


class PointerSlot(NamedTuple):
    slot: int
    place: Place


class NumberSlot(NamedTuple):
    slot: int
    position: int


class IsBelowSlot(NamedTuple):
    slot: int
    place: Place
    other: Place


class DescriptorSlot(NamedTuple):
    slot: int
    place: Place
    tensor_map: driver.TensorMap
    second_place: Place | None


class LinkedLaunch(NamedTuple):
    name: str
    function: int
    blocks: int
    threads: int
    shared_bytes: int
    is_dependent: bool
    slots: list[int]  # The values that never change.
    pointers: list[PointerSlot]
    numbers: list[NumberSlot]
    comparisons: list[IsBelowSlot]
    descriptors: list[DescriptorSlot]


class LinkedProgram(NamedTuple):
    device_index: int
    workspace_bytes: int
    launches: list[LinkedLaunch]


class Places:
    """Gives each workspace its part of the one allocation."""

    def __init__(self) -> None:
        self.workspace_bytes = 0
        self._starts: dict[Workspace, int] = {}

    def __call__(self, address: Address) -> Place:
        buffer, offset = address
        if isinstance(buffer, int):
            return Place(buffer, offset)
        if buffer not in self._starts:
            self._starts[buffer] = self.workspace_bytes
            self.workspace_bytes += round_up(buffer.nbytes, ALLOCATION_BYTES)
        return Place(WORKSPACE, self._starts[buffer] + offset)


def leaves(launch: Launch) -> Iterator[Any]:
    """Yield a launch's arguments, with tuples flattened, in the order of the parameters."""
    pending = [launch.arguments[name] for name in reversed(launch.function.arg_names)]
    while pending:
        x = pending.pop()
        if isinstance(x, tuple):
            pending += reversed(x)
        else:
            yield x


def link(program: Program, functions: list[driver.Function], device: Device) -> LinkedProgram:
    """Lay out each launch's parameters, with gaps for what differs from call to call."""
    places = Places()
    launches = [_link(*pair, places, device) for pair in zip(program, functions, strict=True)]
    return LinkedProgram(device.index, places.workspace_bytes, launches)


def _link(launch: Launch, function: driver.Function, place: Places, device: Device) -> LinkedLaunch:
    binary = function.binary
    linked = LinkedLaunch(
        name=binary.name,
        function=function.handle,
        blocks=launch.blocks,
        threads=binary.warps * WARP_THREADS,
        shared_bytes=binary.shared_bytes,
        is_dependent=launch.arguments["PDL"],
        slots=[],
        pointers=[],
        numbers=[],
        comparisons=[],
        descriptors=[],
    )
    for x in leaves(launch):
        slot, values = len(linked.slots), [0]
        match x:
            case Integer():
                values = [x.value]
            case Pointer():
                linked.pointers.append(PointerSlot(slot, place(x.address)))
            case Number():
                linked.numbers.append(NumberSlot(slot, x.position))
            case IsBelow():
                linked.comparisons.append(IsBelowSlot(slot, place(x.address), place(x.other)))
            case Descriptor():
                data_type, swizzle, box = binary.tensor_maps[len(linked.descriptors)]
                tensor_map = driver.TensorMap(
                    data_type=driver.TF32_DATA_TYPE if x.tf32 else data_type,
                    swizzle=swizzle,
                    sizes=x.shape[::-1],
                    stride_bytes=tuple(stride * x.dtype.itemsize for stride in x.strides[-2::-1]),
                    box=box[::-1],
                    clears_bit_85=device.arch >= 100 and x.nbytes < SMALL_TENSOR_BYTES,
                )
                second = x.second_address and place(x.second_address)
                linked.descriptors.append(
                    DescriptorSlot(slot, place(x.address), tensor_map, second)
                )
                values = [0, *x.shape, *x.strides]  # No kernel reads a pair's stride from here.
            case _:  # A constant is compiled in, and has no slot.
                values = []
        linked.slots.extend(values)
    linked.slots.extend([0] * SCRATCH_POINTERS)
    return linked
