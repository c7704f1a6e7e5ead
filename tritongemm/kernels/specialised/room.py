"""How a tile is cut, and how the stages and the epilogue's buffers share a block's memory."""

from typing import NamedTuple

import torch

from tritongemm.kernels.specialised.stages import GROUP_WARPS
from tritongemm.spec.config import Config
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.problem import Problem

GROUPS = 2  # The fewest warpgroups of a block. If a tile takes only one, they take turns.
PIECE_WIDTHS = 128, 64, 32  # A piece is narrower only where a span is: each costs two barriers.
MOST_AHEAD = 2  # Pieces of the whole inputs. One is in use while the next arrives.
MOST_BEHIND = 4  # Pieces of the whole outputs. This many leave while the next one is computed.
OTHER_SHARED_BYTES = 1024  # More than the barriers take, with the arguments that the warps get.


class Pieces(NamedTuple):
    """How a warpgroup's epilogue goes through its part of a tile."""

    rows: int
    width: int
    ahead: int  # How many pieces of each whole input have a buffer.
    behind: int  # How many pieces of each whole output have one.


def groups_for_a_tile(config: Config) -> int:
    return config.warps // GROUP_WARPS.value


def spans(width: int) -> list[int]:
    """Return the powers of two that make up a tile's width, from the widest down."""
    powers = (1 << bit for bit in reversed(range(width.bit_length())))
    return [span for span in powers if width & span]


def other_bytes(problem: Problem, config: Config, pieces: Pieces) -> int:
    """Return the shared memory that a block takes besides its ring of stages."""
    ending = problem.epilogue
    moved = *ending.whole_inputs * pieces.ahead, *ending.whole * pieces.behind
    buffers = pieces.rows * pieces.width * sum(x.dtype.itemsize for x in moved)
    # A row of an input goes to all the warps, and a column's partial results come from them all.
    exchanged = GROUP_WARPS.value if ROWS in ending.formula.parts else 1
    of_group = buffers + exchanged * pieces.width * torch.int64.itemsize
    return max(GROUPS, groups_for_a_tile(config)) * of_group + OTHER_SHARED_BYTES


def pieces(problem: Problem, config: Config, ring_bytes: int) -> Pieces:
    """Return the best `Pieces` whose buffers fit beside the ring, or else the smallest."""
    rows, columns = config.block_m // groups_for_a_tile(config), config.block_n // problem.products
    part = problem.epilogue.formula.parts.get(COLUMNS)
    widths = [part] if part else [min(x, spans(columns)[-1]) for x in PIECE_WIDTHS]
    ways = [
        Pieces(rows, width, min(ahead, columns // width), behind)
        for ahead in range(MOST_AHEAD, 0, -1)
        for width in dict.fromkeys(widths)
        for behind in range(min(MOST_BEHIND, max(PIECE_WIDTHS[0] // width, 1)), 0, -1)
    ]
    limit = problem.device.shared_bytes - ring_bytes
    return next((x for x in ways if other_bytes(problem, config, x) <= limit), ways[-1])
