"""Compares our backend with Inductor, each in a new process whose caches are empty.

The two build their models together, compile one after the other, and then take turns.
"""

import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from perf.measuring import timing
from perf.measuring.cases import Suite
from perf.measuring.device import ON_GPU
from perf.measuring.rows import COMPILED, OURS, Row, verdict
from perf.measuring.runner import Jobs, Run
from perf.suites.compiled import agreement, running
from perf.suites.compiled.cases import CASES, PROVIDERS
from perf.suites.compiled.running import Start
from perf.suites.programs.comparing import with_empty_caches

SECONDS = 3.0  # One case is sampled for this long, which is about five rounds of the slowest.


def jobs(_: Suite, run: Run) -> Jobs:
    """Return a job for each case whose model's package is installed."""
    return {
        case: partial(compare, case)
        for case, recipe in CASES.items()
        if run.finds(recipe.needs, needed_by=f"compiled, {case}")
    }


def compare(case: str) -> list[Row]:
    """Measure a case, and return Inductor's row and ours."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        processes = {
            name: stack.enter_context(with_empty_caches(root / name)) for name in PROVIDERS
        }
        for built in [process.submit(running.build, case, x) for x, process in processes.items()]:
            built.result()
        # Ours goes first, so that any wait for libraries to be read from disk counts against us.
        starts = {x: processes[x].submit(running.start).result() for x in (OURS, COMPILED)}
        timers = {name: partial(_time_step, process) for name, process in processes.items()}
        theirs, ours = rows(case, starts, timing.interleave(timers, SECONDS))
    # The suite is long, so a run that is cut short should have shown something.
    tqdm.write(f"{case}: ratio {ours['ratio']:.3f}, {ours['check']}", file=sys.stderr)
    return [theirs, ours]


def _time_step(process: Executor) -> float:
    return process.submit(running.time_step).result()


def rows(case: str, starts: Mapping[str, Start], seconds: Mapping[str, float]) -> list[Row]:
    """Return Inductor's row and ours, from each provider's start and the time of its warm step."""
    theirs, ours = (
        {
            "case": case,
            "dtype": f"bfloat16 {CASES[case].task}",
            "provider": name,
            "µs": seconds[name] * 1e6,
            "steps/s": 1 / seconds[name],
            "ratio": seconds[COMPILED] / seconds[name],
            "first call s": starts[name].first_seconds,
            "peak MB": starts[name].peak_megabytes,
        }
        for name in (COMPILED, OURS)
    )
    checked = agreement.check(starts[COMPILED].samples, starts[OURS].samples)
    problems = starts[OURS].our_problems
    checked["detail"] = f"{problems} problems on our kernels; worst output: {checked['detail']}"
    if ON_GPU and not problems:  # The backend may rightly leave all of a tiny model to Inductor.
        checked |= verdict(False)
    return [theirs, ours | checked]
