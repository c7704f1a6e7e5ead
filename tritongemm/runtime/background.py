"""`tuning="background"`: torch stands in while a worker chooses a config and compiles it."""

import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from tritongemm.compat import compiler
from tritongemm.compat.compiler import Binary
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import choosing, loading, settings
from tritongemm.runtime.choosing import Choice
from tritongemm.runtime.compiling import binaries, workers
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import ranking, store
from tritongemm.tuning.cost import screening
from tritongemm.tuning.cost.screening import Screen
from tritongemm.tuning.evidence import Evidence


class Prepared(NamedTuple):
    """What a worker has made for a bucket, and how long that took."""

    screen: Screen | None
    binaries: dict[str, Binary]
    seconds: float


# The calls that `override()` leaves to torch until a job ends, by a key that is quick to make.
passing_by: dict[Any, Future[Any]] = {}


def why_torch_keeps(problem: Problem) -> str | None:
    """Return why torch is to go on computing this problem even after `wait()`, if it is."""
    if problem.dtype == torch.float64 and problem.epilogue.formula.reads_product:
        return "cuBLAS is faster in float64"
    return None


def can_stand_in(problem: Problem) -> bool:
    """Whether torch has the product, and would compute it at least as accurately as was asked."""
    is_wide = problem.dtype.itemsize != 2  # 8-bit operands are multiplied in float32 there.
    too_rough = is_wide and problem.arithmetic != "tf32" and settings.allows_tf32()
    return not too_rough and not (problem.dtype == torch.int8 and problem.out.dtype == torch.int32)


def choose(problem: Problem) -> Choice | Future[Prepared]:
    """Return a choice that is ready to run, or else the worker's job that is preparing one.

    The caller asks again once that job has ended. A job that failed is returned as it is.
    """
    bucket, seconds = store.name(problem), 0.0
    job = workers.find(bucket)
    if job and (not job.done() or job.exception()):
        return job
    if job:
        workers.forget(bucket)
        passing_by.clear()
        seconds = job.result().seconds
        if screen := job.result().screen:
            screening.keep(screen)
    config = None
    # The first look at a bucket takes some milliseconds, which a model's many would add up.
    if INTERPRETING or job or screening.is_made(problem) or store.read(problem):
        outcome = choosing.without_waiting(problem)
        if isinstance(outcome, Choice):
            return outcome._replace(compile_seconds=seconds)
        config = outcome
    return workers.submit(
        _prepare, problem, config, key=bucket, save=lambda x: binaries.add(x.binaries)
    )


def _prepare(problem: Problem, config: Config | None) -> Prepared:
    """Compile a config in a worker, or the cost model's choice if none is given."""
    start = time.perf_counter()
    config = config or ranking.best(problem, Evidence({}))
    wanted = loading.specialisations(problem, config)
    compiled = {name: binaries.find(name) or compiler.compile(x) for name, x in wanted.items()}
    screen = screening.of(problem) if screening.applies(problem) else None
    return Prepared(screen, compiled, time.perf_counter() - start)
