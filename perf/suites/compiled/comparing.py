"""Compares our backend with Inductor, each in a new process whose caches are empty.

The providers build their models together, compile one after the other, and then take turns.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from perf.measuring import timing
from perf.measuring.cases import Suite
from perf.measuring.device import ON_GPU
from perf.measuring.rows import OURS, Row, verdict
from perf.measuring.runner import Jobs, Run
from perf.suites.compiled import agreement, running
from perf.suites.compiled.cases import CASES, recipe_of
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


def compare(case: str, peers: Sequence[str] = ()) -> list[Row]:
    """Measure a case, and return the rows of the baseline, of these peers, and of ours."""
    providers = recipe_of(case).baseline, *peers, OURS
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        processes = {
            name: stack.enter_context(with_empty_caches(root / str(number)))
            for number, name in enumerate(providers)
        }
        for built in [process.submit(running.build, case, x) for x, process in processes.items()]:
            built.result()
        # Ours goes first, so that any wait for libraries to be read from disk counts against us.
        starts = {x: processes[x].submit(running.start).result() for x in reversed(providers)}
        timers = {name: partial(_time_step, process) for name, process in processes.items()}
        found = rows(case, starts, timing.interleave(timers, SECONDS))
    # The suite is long, so a run that is cut short should have shown something.
    tqdm.write(f"{case}: ratio {found[-1]['ratio']:.3f}, {found[-1]['check']}", file=sys.stderr)
    return found


def _time_step(process: Executor) -> float:
    return process.submit(running.time_step).result()


def rows(case: str, starts: Mapping[str, Start], seconds: Mapping[str, float]) -> list[Row]:
    """Return a row for each provider, from its start and the time of its warm step.

    In `seconds` the baseline comes first, and ours last.
    """
    recipe = recipe_of(case)
    *theirs, ours = (
        {
            "case": case,
            "dtype": f"bfloat16 {recipe.task}",
            "provider": name,
            "µs": seconds[name] * 1e6,
            "steps/s": 1 / seconds[name],
            "ratio": seconds[recipe.baseline] / seconds[name],
            "first call s": starts[name].first_seconds,
            "peak MB": starts[name].peak_megabytes,
        }
        for name in seconds
    )
    samples = starts[recipe.baseline].samples, starts[OURS].samples
    checked = agreement.check(*samples, is_fp8=recipe.is_fp8)
    problems = starts[OURS].our_problems
    checked["detail"] = f"{problems} problems on our kernels; worst output: {checked['detail']}"
    if ON_GPU and not problems:  # The backend may rightly leave all of a tiny model to Inductor.
        checked |= verdict(False)
    return [*theirs, ours | checked]
