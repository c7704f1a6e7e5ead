"""`tuning="background"`: torch stands in while a worker chooses a config and compiles it."""

import time
from concurrent.futures import Future
from pathlib import Path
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
    screen: Screen | None
    binaries: dict[str, Binary]
    seconds: float


_jobs: dict[Path, Future[Prepared]] = {}  # The newest for each bucket.
# For `override()`: calls, by a key that is quick to make, and the job that they wait for.
passing_by: dict[Any, Future[Any]] = {}


def why_torch_keeps(problem: Problem) -> str | None:
    if problem.dtype == torch.float64 and problem.epilogue.formula.reads_product:
        return "cuBLAS is faster in float64"
    return None


def can_stand_in(problem: Problem) -> bool:
    """Whether torch has the product, and would compute it at least as accurately as was asked."""
    is_wide = problem.dtype.itemsize != 2  # 8-bit operands are multiplied in float32 there.
    too_rough = is_wide and problem.arithmetic != "tf32" and settings.allows_tf32()
    return not too_rough and not (problem.dtype == torch.int8 and problem.out.dtype == torch.int32)


def choose(problem: Problem) -> Choice | Future[Prepared]:
    """What is ready to run, or else the job to ask again after. A failed job holds its error."""
    bucket, seconds = store.name(problem), 0.0
    job = _jobs.get(bucket)
    if job and (not job.done() or job.exception()):
        return job
    if job:
        _jobs.pop(bucket, None)
        passing_by.clear()
        _save(job)  # A job is done a moment before its callback runs.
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
    job = _jobs[bucket] = workers.submit(_prepare, problem, config)
    job.add_done_callback(_save)
    return job


def _save(job: Future[Prepared]) -> None:
    """At once: this process may never come back to the bucket, and the next one will."""
    if not job.exception():
        binaries.add(job.result().binaries)


def _prepare(problem: Problem, config: Config | None) -> Prepared:
    """In a worker."""
    start = time.perf_counter()
    config = config or next(ranking.best_first(problem, Evidence({})))
    wanted = loading.specialisations(problem, config)
    compiled = {name: binaries.find(name) or compiler.compile(x) for name, x in wanted.items()}
    screen = screening.of(problem) if screening.applies(problem) else None
    return Prepared(screen, compiled, time.perf_counter() - start)


def forget() -> None:
    """After `wait()`: a job that failed may be tried again, and no call need pass ours by."""
    _jobs.clear()
    passing_by.clear()
