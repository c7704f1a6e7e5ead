"""Describes a GPU, as far as choosing and compiling a kernel need it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

H100_BANDWIDTH = 3.35e12  # The peak of the card that `Costs` describes, in bytes a second.


class KernelCosts(NamedTuple):
    """The constants of the cost model that differ between kernels."""

    launch_seconds: float  # The time from the end of the kernel before to the first load.
    load_rate: float  # The bytes a second that one SM reads from L2.
    step_gap_seconds: float  # The idle time in each step along K.
    tile_gap_seconds: float  # The idle time between two tiles.
    # A step's time is a soft maximum of its limits, with this exponent. At 6, two equal limits take
    # 12% longer than one.
    softness: float = 6
    wide_element_slowdown: float = 3  # The slowdown of irregular loads of 4 or 8 bytes at a time.


class TileCosts(NamedTuple):
    """How much slower one tile is than the cost model's formulas say, as measured on a GPU."""

    step: float = 1  # For a step along K, on an SM that other blocks keep busy.
    lone_step: float = 1  # For a step of a block that has to wait for its own loads.
    ending: float = 1  # For storing the tile and starting the next.


class Costs(NamedTuple):
    """The constants of the cost model. These are an H100's: `python -m perf.fit` finds another's.

    A rate is in FLOP or bytes a second. A slowdown multiplies a time.
    """

    # These are the rates and delays of one SM.
    mma_rate: float = 7.6e12  # The tensor cores' rate with 16-bit inputs.
    fma_rate: float = 280e9
    float64_rate: float = 450e9
    shared_memory_rate: float = 310e9
    zero_fill_rate: float = 190e9  # TMA fills in zeros past the edge of an operand at this rate.
    store_rate: float = 49e9
    # The elements a second that are stored to an irregular result.
    element_store_rate: float = 11e9
    cutting_rate: float = 15e9  # The float32 values a second that are cut into three bf16 pieces.
    element_address_seconds: float = 12e-12  # Setting up an irregular element's load takes this.
    narrow_load_seconds: float = 0.37e-6  # Irregular 16-bit loads wait so long in each step.
    refill_seconds: float = 0.58e-6  # An empty pipeline takes so long to fill for the next tile.
    instruction_rate: float = 5.8e9  # The instructions a second of all its warps together.
    warp_instruction_rate: float = 2.2e9  # The instructions a second of one warp alone.
    cache_line_rate: float = 1.7e9  # The cache lines a second that L1 looks up, one at a time.
    dram_latency_seconds: float = 0.85e-6  # A load takes so long. The pipeline's stages share it.
    l2_latency_seconds: float = 0.35e-6
    barrier_gap_seconds: float = 80e-9  # Two warp groups take so long to meet in each step.
    mma_wait_seconds: float = 74e-9  # A step that waits for its own MMA loses so much.

    irregular_load_slowdown: float = 4.8  # For irregular loads of one or two bytes at a time.
    straddled_line_slowdown: float = 2.3  # For rows that do not start on a cache line.
    spill_slowdown: float = 1.4  # For a loop or a store whose addresses do not fit the registers.
    transposed_store_slowdown: float = 1.6
    register_operand_slowdown: float = 3  # For operands that reach the MMA through registers.
    promotion_slowdown: float = 1.2  # For adding each step of an fp8 sum outside the tensor cores.
    bank_conflict_slowdown: float = 7  # For the FMA loop on a column-major b.

    # These belong to the whole GPU. `for_memory` scales the first two to another card's.
    dram_rate: float = 3.3e12
    copy_rate: float = 3.2e12
    pass_launch_seconds: float = 2e-6  # Each launch before or after the product costs so much.
    head_start_seconds: float = 0.2e-6  # A launch that prefetches saves so much.

    def for_memory(self, bandwidth: float) -> "Costs":
        """Return the constants for a card whose memory has this peak bandwidth."""
        scale = bandwidth / H100_BANDWIDTH
        return self._replace(dram_rate=self.dram_rate * scale, copy_rate=self.copy_rate * scale)


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # 90 for sm_90.
    sms: int
    shared_bytes: int  # The most that one block may use.
    l2_bytes: int
    index: int = 0
    clock_rate: float = 1.98e9  # The highest rate, in cycles a second.
    costs: Costs = Costs()  # noqa: RUF009 (It is immutable.)
    kernel_costs: tuple[tuple[str, KernelCosts], ...] = ()  # These replace the named kernels' own.
    tile_costs: tuple[tuple[str, TileCosts], ...] = ()  # Each is under its `Config.tile_name`.

    @cached_property
    def measured_tiles(self) -> dict[str, TileCosts]:
        return dict(self.tile_costs)

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.arch < 120

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", f"{self.name} {self.sms}sm")
