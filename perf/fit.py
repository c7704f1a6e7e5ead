"""Time many configs on this GPU, fit the cost model's constants to them, and save those."""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from perf.measuring.cases import Shape
from tritongemm.dispatch.description import SCALES
from tritongemm.dispatch.product import Product
from tritongemm.ops.dense import dense
from tritongemm.runtime import cache, devices, loading
from tritongemm.runtime.call import Call
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device
from tritongemm.spec.problem import Problem
from tritongemm.tuning import folder, sample, timing
from tritongemm.tuning.cost import estimates, fitted

PROGRAM = "python -m perf.fit"
# Each limit of the model decides the time of some of these: launches, latency, DRAM, the MMA.
SHAPES = [
    (256, 256, 256),
    (16, 4096, 4096),
    (128, 2048, 8192),
    (1024, 1024, 1024),
    (4096, 4096, 2048),
]
ODD_SHAPE = (1023, 1025, 1027)
THIN_SHAPES = [(1, 4096, 4096), (2**20, 3, 3), (4, 4, 2**18), (33, 4097, 2049)]  # In float32.
RAGGED_SHAPES = 60  # Real lengths through real layers. They tell the 16-bit tiles apart.
CONFIGS_FOR_A_PROBLEM = 16  # The model's best half of them, and a random half of the others.
ROUNDS = 6  # Of Gauss-Newton. It has settled by then.
# The weight that keeps a constant where it was, against 1 for each timing. One that no timing
# depends on then stays.
PRIOR = 0.3
TRIES = 3  # To time a problem undisturbed.
NUDGE = 0.01  # Of a constant's logarithm, to find the slope.


class Timing(NamedTuple):
    problem: Problem
    config: Config
    seconds: float


def ragged_shapes() -> list[Shape]:
    """Seeded and log-uniform: 16 to 4096 rows, through layers that are 768 to 16,384 wide."""
    draw = random.Random(0)

    def size(least: int, most: int, multiple: int) -> int:
        return multiple * round(least * (most / least) ** draw.random() / multiple)

    return [
        (size(16, 4096, 1), size(768, 16384, 128), size(768, 16384, 128))
        for _ in range(RAGGED_SHAPES)
    ]


def calls(device: torch.device) -> Iterator[Call]:
    def operands(shape: Shape, dtype: torch.dtype, by_rows: bool) -> list[torch.Tensor]:
        m, n, k = shape
        a, b = (torch.empty(x, k, dtype=dtype, device=device) for x in (m, n))
        return [a, b.view(k, n) if by_rows else b.T]

    for shape, by_rows in itertools.product([*SHAPES, ODD_SHAPE], (False, True)):
        yield Call(dense("mm"), (*operands(shape, torch.bfloat16, by_rows), None))
    for shape in ragged_shapes():
        yield Call(dense("mm"), (*operands(shape, torch.bfloat16, False), None))
    for shape in THIN_SHAPES:
        yield Call(dense("mm"), (*operands(shape, torch.float32, False), None))
    for shape in SHAPES[2:4]:
        for precision in "ieee", "bf16x6", "tf32":
            yield Call(dense("mm", None, precision), (*operands(shape, torch.float32, False), None))
        yield Call(dense("mm"), (*operands(shape, torch.float64, False), None))
        byte, one = (
            torch.int8 if devices.why_no_fp8(device) else torch.float8_e4m3fn,
            torch.ones((), device=device),
        )
        yield Call(
            Product("scaled_mm", SCALES, (torch.bfloat16,)),
            (*operands(shape, byte, False), None, one, one),
        )


def measure(device: torch.device) -> list[Timing]:
    chooser, work = random.Random(0), {}
    for call in calls(device):
        problem = sample.of(cache.find(call).problem)
        # A peeled config's time depends on the constants through its strip's config too.
        configs = [config for config in estimates.ranked(problem) if not config.peel]
        best, rest = configs[: CONFIGS_FOR_A_PROBLEM // 2], configs[CONFIGS_FOR_A_PROBLEM // 2 :]
        work[problem] = best + chooser.sample(rest, min(len(rest), CONFIGS_FOR_A_PROBLEM // 2))
        loading.start_compiling(problem, work[problem])
    return [
        Timing(problem, config, seconds)
        for problem, configs in tqdm(work.items(), leave=False)
        for config, seconds in undisturbed(problem, configs).items()
    ]


def undisturbed(problem: Problem, configs: list[Config]) -> dict[Config, float]:
    """Constants that were fitted to a busy GPU would mislead every later choice."""
    for _ in range(TRIES):
        measured = timing.measure(problem, loading.load(problem, configs))
        if not measured.is_disturbed:
            return measured.seconds
    sys.exit(f"{PROGRAM}: the GPU is throttled, or another process is using it; nothing was saved")


def errors(device: Device, timings: list[Timing]) -> np.ndarray:
    """The logarithm of each modelled time over the measured one."""
    problems = {x.problem: replace(x.problem, device=device) for x in timings}
    return np.log(
        [estimates.gpu_seconds(problems[x.problem], x.config) / x.seconds for x in timings]
    )


def fit(device: Device, timings: list[Timing]) -> Device:
    """Least squares in logarithms, so that constants stay positive and short times count too."""
    named = {name: value for name, value in fitted.constants(device).items() if value > 0}
    start, identity = np.log(list(named.values())), np.eye(len(named))

    def at(logarithms: np.ndarray) -> Device:
        return fitted.with_constants(
            device, dict(zip(named, np.exp(logarithms).tolist(), strict=True))
        )

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(at(logarithms), timings), PRIOR * (logarithms - start)])

    point = start
    for _ in range(ROUNDS):
        here = residuals(point)
        slopes = np.vstack([np.zeros((len(timings), len(named))), PRIOR * identity])
        for column, (name, unit) in enumerate(zip(named, identity, strict=True)):
            rows = [row for row, x in enumerate(timings) if _depends_on(x.config, name)]
            nudged = errors(at(point + NUDGE * unit), [timings[row] for row in rows])
            slopes[rows, column] = (nudged - here[rows]) / NUDGE
        step = np.linalg.lstsq(slopes, -here, rcond=None)[0]
        # The model has corners, so a whole step may overshoot.
        tries = [point + share * step for share in (0, 0.25, 0.5, 1)]
        point = min(tries, key=lambda x: float(np.linalg.norm(residuals(x))))
    return at(point)


def _depends_on(config: Config, constant: str) -> bool:
    """A kernel's constants, and a tile's, change the time of no other."""
    return constant.rpartition(".")[0] in ("", config.kernel, config.tile_name)


def report(before: Device, after: Device, timings: list[Timing]) -> str:
    table = pd.DataFrame({"before": fitted.constants(before), "fitted": fitted.constants(after)})
    medians = [f"{np.expm1(np.median(np.abs(errors(x, timings)))):.1%}" for x in (before, after)]
    summary = f"Median error of {len(timings)} timings: {medians[0]} before, {medians[1]} fitted"
    return f"{table.to_string(float_format='%.3g')}\n{summary}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="print them, but do not save them")
    args = parser.parse_args(argv)
    if not (torch.cuda.is_available() and timing.is_meaningful()):
        sys.exit(f"{parser.prog}: it needs a GPU to time, and TRITON_INTERPRET unset")
    gpu = torch.device("cuda", torch.cuda.current_device())
    if reason := devices.why_unsupported(gpu):
        sys.exit(f"{parser.prog}: no kernel for {reason}")
    before, timings = devices.describe(gpu), measure(gpu)
    after = fit(before, timings)
    print(before.name, report(before, after, timings), sep="\n")
    if not args.dry_run:
        if not fitted.save(after):
            sys.exit(f"{parser.prog}: the constants were not saved")
        print(f"Saved in {folder.path() / fitted.file(after)}; delete that file to undo this")


if __name__ == "__main__":
    main()
