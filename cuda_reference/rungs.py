"""The list of rungs. To add one, write its numbered ``.cu`` file and give it a line here."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rung:
    """What a rung accepts."""

    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16)
    tiles: tuple[int, ...] = ()  # The values of ``tile=``.
    default_tile: int = 0
    vector_loads: bool = False  # Whether every row must start at a multiple of 16 bytes.


RUNGS = {
    "naive": Rung(),
    "shared": Rung(tiles=(16, 32), default_tile=32),
    "unrolled": Rung(tiles=(16, 32), default_tile=32),
    "register_tiled": Rung(),
    "vectorized": Rung(vector_loads=True),
    "double_buffered": Rung(vector_loads=True),
    "tensor_core": Rung(dtypes=(torch.float16,), vector_loads=True),
}
KERNELS = tuple(RUNGS)
