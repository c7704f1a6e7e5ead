"""How long a tile's epilogue takes for its arithmetic, and for waiting on its inputs."""

from tritongemm.formulas.expression import values
from tritongemm.kernels.kernel import Profile
from tritongemm.spec.config import Config
from tritongemm.spec.formula import PER_PART, Formula, Parts, Step
from tritongemm.spec.layout import ROWS
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import WARP_THREADS

# A warp holds only some rows of a column, so to reduce one it shuffles three times, and then meets
# the other warps in shared memory. That takes about this many instructions and threads.
INSTRUCTIONS_FOR_A_COLUMN, THREADS_FOR_A_COLUMN = 24, 8
# Where each thread loads one value of an input that varies by row, Triton keeps that layout. With
# several such inputs it moves the tile there and back, at this many instructions an element.
MOVING_INSTRUCTIONS = 40
# Bytes a second, at which a block reads a whole input if it waits for each piece in turn.
WAITING_LOAD_RATE = 16e9


def seconds(problem: Problem, config: Config, profile: Profile) -> float:
    """Return the time that one tile's epilogue takes of its SM."""
    ending, area = problem.epilogue, config.block_m * config.block_n
    instructions = 0.0
    if not ending.is_light:
        parts = [Parts.of(step) for step in ending.formula.steps if step.operator != PER_PART]
        down_columns = sum(x.dim == ROWS for x in parts if x)
        each = INSTRUCTIONS_FOR_A_COLUMN * THREADS_FOR_A_COLUMN * config.warps * config.block_n
        instructions += area * _steps_for_an_element(ending.formula) + down_columns * each
    rate = WARP_THREADS * problem.device.costs.instruction_rate
    if profile.fetches_inputs_early:
        return instructions / rate
    by_row = sum(x.strides[-2] != 0 == x.strides[-1] for x in ending.inputs)
    if by_row > 1 and ending.whole and config.block_m >= config.threads:
        instructions += area * MOVING_INSTRUCTIONS
    loaded = area * sum(x.dtype.itemsize for x in ending.whole_inputs)
    return instructions / rate + loaded / WAITING_LOAD_RATE


def _steps_for_an_element(formula: Formula) -> int:
    def is_whole(step: Step, arguments: list[bool]) -> bool:
        return step.operator == "product" or (any(arguments) and not Parts.of(step))

    return sum(values(formula, is_whole))
