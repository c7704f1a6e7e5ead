"""A GPU, as much of it as choosing and compiling a kernel needs."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

H100_BANDWIDTH = 3.35e12  # The peak of the card that `Costs` describes, in bytes a second.


class KernelCosts(NamedTuple):
    """The constants of the cost model that differ between kernels."""

    launch_seconds: float  # From the end of the kernel before to the first load.
    load_rate: float  # Bytes a second, from L2 into one SM.
    step_gap_seconds: float  # Idle time in each step along K.
    tile_gap_seconds: float  # Idle time between two tiles.
    softness: float = 6  # Of the maximum of its limits. At 6, two level ones take 12% longer.
    wide_element_slowdown: float = 3  # Of irregular loads, which take 4 or 8 bytes at a time.


class TileCosts(NamedTuple):
    """How much slower one tile is than the cost model's formulas say, as measured on a GPU."""

    step: float = 1  # Of a step along K, on an SM that other blocks keep busy.
    lone_step: float = 1  # Of the same, for a block that has to wait for its own loads.
    ending: float = 1  # Of storing the tile, and starting the next.


class Costs(NamedTuple):
    """The constants of the cost model. These are an H100's: `python -m perf.fit` finds another's.

    A rate is in FLOP or bytes a second. A slowdown multiplies a time.
    """

    # Of one SM.
    mma_rate: float = 7.6e12  # With 16-bit inputs.
    fma_rate: float = 280e9
    float64_rate: float = 450e9
    shared_memory_rate: float = 310e9
    zero_fill_rate: float = 190e9  # Of TMA, past the edge of an operand.
    store_rate: float = 49e9
    element_store_rate: float = 11e9  # Elements a second, of an irregular result.
    cutting_rate: float = 15e9  # Values a second, into three bf16 pieces.
    element_address_seconds: float = 12e-12  # To set up the load of each irregular element.
    narrow_load_seconds: float = 0.37e-6  # Waited in each step, by irregular 16-bit loads.
    refill_seconds: float = 0.58e-6  # Of an empty pipeline, for the next tile.
    instruction_rate: float = 5.8e9  # Of all its warps.
    warp_instruction_rate: float = 2.2e9  # Of one alone.
    cache_line_rate: float = 1.7e9  # Of L1, which looks up one line at a time.
    dram_latency_seconds: float = 0.85e-6  # Of a load. The pipeline's stages share it.
    l2_latency_seconds: float = 0.35e-6
    barrier_gap_seconds: float = 80e-9  # In each step, where two warp groups meet.
    mma_wait_seconds: float = 74e-9  # In each step that waits for its own MMA.

    irregular_load_slowdown: float = 4.8  # They go a byte or two at a time.
    straddled_line_slowdown: float = 2.3  # Rows that do not start on a cache line.
    spill_slowdown: float = 1.4  # Of a loop or a store whose addresses do not fit the registers.
    transposed_store_slowdown: float = 1.6
    register_operand_slowdown: float = 3  # They reach the tensor cores through registers.
    promotion_slowdown: float = 1.2  # Adding each step of an fp8 sum outside the tensor cores.
    bank_conflict_slowdown: float = 7  # The FMA loop on a column-major b.

    # Of the whole GPU. `for_memory` scales the first two to another card's.
    dram_rate: float = 3.3e12
    copy_rate: float = 3.2e12
    pass_launch_seconds: float = 2e-6  # For each launch before or after the product.
    head_start_seconds: float = 0.2e-6  # What a prefetching launch saves.

    def for_memory(self, bandwidth: float) -> "Costs":
        """For a card whose memory has this peak bandwidth."""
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
    clock_rate: float = 1.98e9  # The highest, in cycles a second.
    costs: Costs = Costs()  # noqa: RUF009 (It is immutable.)
    kernel_costs: tuple[tuple[str, KernelCosts], ...] = ()  # In place of the named kernels' own.
    tile_costs: tuple[tuple[str, TileCosts], ...] = ()  # By `Config.tile_name`.

    @cached_property
    def measured_tiles(self) -> dict[str, TileCosts]:
        return dict(self.tile_costs)

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.arch < 120

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", f"{self.name} {self.sms}sm")
