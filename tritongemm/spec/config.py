"""A config: the kernel, the tile and the rewrites with which a problem is run."""

from dataclasses import dataclass

from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import WARP_THREADS, ceil_div


@dataclass(frozen=True)
class Config:
    """One way to run a problem. The tuning store holds these fields by name."""

    kernel: str
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    unroll: int = 1
    splits: int = 1  # K is cut into so many slices, which are computed apart and then summed.
    swap: bool = False  # Compute the transposed problem, so that block_m tiles N.
    repack: bool = False  # First copy the operands that are laid out badly.
    peel: bool = False  # Leave the last, partial wave of tiles to another config.

    def grid(self, problem: Problem) -> tuple[int, int]:
        """Return the tiles down and across one matrix of the result. A gated pair shares a tile."""
        m, n = (self.block_n, self.block_m) if self.swap else (self.block_m, self.block_n)
        return ceil_div(problem.m, m), ceil_div(problem.n * problem.products, n)

    @property
    def tile_name(self) -> str:
        """The name of the main loop and its tile, without the rewrites."""
        sides = f"{self.block_m}×{self.block_n}×{self.block_k}"
        unrolling = f", unroll {self.unroll}" if self.unroll > 1 else ""
        return f"{self.kernel} {sides}, {self.stages} stages, {self.warps} warps{unrolling}"

    @property
    def threads(self) -> int:
        return WARP_THREADS * self.warps

    @property
    def square_side(self) -> int:
        """The side of the squares that a triangular problem is divided into."""
        return max(self.block_m, self.block_n)

    def most_tiles(self, problem: Problem) -> int:
        """Return the most tiles that a kernel may have to compute.

        The problem is the one that the kernel is given, where each slice of K is a matrix of its
        own.
        """
        if not problem.triangular:
            return problem.most_tiles(*self.grid(problem))
        across = ceil_div(problem.m, self.square_side)
        in_a_square = self.square_side**2 // (self.block_m * self.block_n)
        return problem.batch * across * (across + 1) // 2 * in_a_square

    def tiles(self, problem: Problem) -> int:
        """Return the tiles to expect. With groups of rows, that is fewer than `most_tiles`."""
        if problem.grouped == "m":  # On average, a group's last tile is half empty.
            rows, columns = self.grid(problem)
            return (rows + min(problem.batch // 2, max(problem.m - 1, 0))) * columns
        return self.most_tiles(problem)

    def steps(self, problem: Problem) -> int:
        """Return each tile's trips round the loop along K. For groups along K, it is the mean."""
        slices = problem.batch if problem.grouped == "k" else self.splits
        return ceil_div(problem.k, self.block_k * self.unroll * slices)

    def __str__(self) -> str:
        words = [
            self.tile_name,
            f"split-K {self.splits}" if self.splits > 1 else "",
            "swapped" if self.swap else "",
            "repacked" if self.repack else "",
            "peeled" if self.peel else "",
        ]
        return ", ".join(filter(None, words))
