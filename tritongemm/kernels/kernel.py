"""What the rest of the package knows about a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tritongemm.kernels.device import long_sums
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device, KernelCosts
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Program


class Profile(NamedTuple):
    """How a main loop spends its time, in the cost model's terms."""

    a: Layout  # The operands as the loop loads them.
    b: Layout
    flops_rate: float  # The rate of the problem's own arithmetic, on one SM.
    pieces: int = 1  # Tiles of each operand that one step loads.
    preparing_seconds: float = 0  # The time that one step's tiles take between load and MMA.
    uses_tma: bool = False
    moves_last_row: bool = False  # The last row of tiles moves back to end at the edge.
    moves_last_column: bool = False
    stays_resident: bool = False  # A block takes many tiles, so it cannot move to an idle SM.
    overlaps_tiles: bool = False  # The next tile loads while this one is stored.
    gains_head_start: bool = False  # Its prefetch covers the wait for its first loads.
    fetches_inputs_early: bool = False  # The epilogue's whole inputs load during the main loop.
    hides_epilogue: bool = False  # The next tile is multiplied during this one's epilogue.


class Work(NamedTuple):
    """What a block does, for the cost model, in a loop that is not bound by its MMAs."""

    instructions: float  # Summed over its warps.
    cache_lines: float  # The lines that its loads and stores touch, counted at every touch.
    l2_bytes: float
    values: int  # The values of the sum that each thread holds.


class Kernel(ABC):
    """A main loop, with its legal configs and its cost.

    Its methods get the problem that the rewrites leave: already repacked, split and swapped.
    """

    name: str  # Configs and the tuning store know it by this.
    min_arch: int
    costs: KernelCosts
    tiles: Mapping[Any, Sequence[tuple[int, ...]]]  # Configs' fields, by kind of problem.
    multiplies = True  # False for one that runs only an epilogue.
    reads_packed_weights = False  # A kernel that reads quantised weights reads no other b.
    gains_from_repacking = True
    can_mirror = True  # Whether it can run a triangular problem.
    hides_stores = False  # Whether some of a block's warps multiply while others store.
    sums_symmetrically = True  # Whether a @ b and (bᵀ @ aᵀ)ᵀ have the same bits.
    has_erratic_splits = False  # If the cost model cannot rank its splits of K, all are timed.
    compiles_slowly = False  # If so, another kernel may be compiled first, to run meanwhile.
    blocks_to_fill_an_sm = 2  # K is split only until an SM has this many. With 0 it is never split.

    @abstractmethod
    def configs(self, problem: Problem) -> list[Config]:
        """Return the legal configs for a problem. The caller checks their shared memory."""

    @abstractmethod
    def shared_bytes(self, problem: Problem, config: Config) -> int: ...

    @abstractmethod
    def profile(self, problem: Problem, config: Config) -> Profile | Work: ...

    @abstractmethod
    def program(self, problem: Problem, config: Config) -> Program: ...

    def runs_on(self, device: Device) -> bool:
        return device.arch >= self.min_arch

    def holds_parts(self, problem: Problem, config: Config) -> bool:
        """Whether a tile is one part tall and whole parts wide, where its formula reduces."""
        widths = problem.epilogue.formula.parts
        is_whole = config.block_n // problem.products % widths.get(COLUMNS, 1) == 0
        return is_whole and config.block_m == widths.get(ROWS, config.block_m)

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        """Whether it adds its products in the one order that batch invariance allows.

        Tensor cores go along K in the same way whatever the tile.
        """
        return problem.dtype != torch.float32 or problem.arithmetic == "tf32"

    def spills(self, problem: Problem, config: Config) -> bool:
        """Whether its sums would not fit in the registers."""
        return long_sums.spills(problem, config)

    def tile_count(self, problem: Problem, config: Config) -> int:
        return config.tiles(problem)

    def passes(self, problem: Problem) -> list[int]:
        """Return the bytes that each launch before the main loop moves, into a workspace."""
        return []

    def workspace_bytes(self, problem: Problem) -> int:
        return 0

    def gains_from_peeling(self, config: Config) -> bool:
        return False

    def listed(self, kind: Any) -> list[Config]:
        """Return the configs that `tiles` has for one kind of problem."""
        return list(self._configs.get(kind, ()))

    @cached_property
    def _configs(self) -> dict[Any, list[Config]]:
        tiles: Any = self.tiles
        return {kind: [Config(self.name, *fields) for fields in tiles[kind]] for kind in tiles}


def stage_bytes(problem: Problem, config: Config) -> int:
    """Return the bytes in one step's tiles of a and b, as they are stored."""
    a, b = problem.a.layout.dtype.itemsize, problem.b.layout.dtype.itemsize
    return (config.block_m * a + config.block_n * b) * config.block_k * config.unroll


def flops_rate(problem: Problem, *, tf32_from_shared_memory: bool) -> float:
    """Return one SM's FLOP/s, in a loop that multiplies the operands' own tiles."""
    costs, size = problem.device.costs, problem.dtype.itemsize
    if size == 1 and (problem.a.layout.column_major or not problem.b.layout.column_major):
        return costs.mma_rate / costs.register_operand_slowdown
    if size == 1 and problem.promotes:
        return costs.mma_rate * 2 / costs.promotion_slowdown
    if size <= 2:
        return costs.mma_rate * 2 / size
    if problem.arithmetic == "tf32":
        slowdown = 1 if tf32_from_shared_memory else costs.register_operand_slowdown
        return costs.mma_rate / 2 / slowdown
    if size == 8:
        return costs.float64_rate
    return costs.fma_rate / (costs.bank_conflict_slowdown if problem.b.layout.column_major else 1)
