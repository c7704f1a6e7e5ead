"""Whole programs in new processes: what `override()` costs at the start, and gains after it.

Each way of starting has a process of its own, and so has torch. They import and build their
models together, to save time, and then only one works at once.
"""

import shutil
import tempfile
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from perf.measuring import timing
from perf.measuring.cases import Suite
from perf.measuring.device import ON_GPU
from perf.measuring.rows import Row
from perf.measuring.runner import Jobs, Run
from perf.suites.models import TRANSFORMERS
from perf.suites.programs import accelerated, serving
from perf.suites.programs.comparing import compared, serve, serve_after, with_empty_caches
from perf.suites.programs.serving import Response

FIRST_LENGTHS = (37, 200, 700) if ON_GPU else (3, 5)
# Four of these share a tuning bucket with each first length, both in generating and in training.
UNSEEN_LENGTHS = (41, 48, 55, 62, 201, 208, 229, 250, 601, 640, 701, 750) if ON_GPU else (4,)
STEADY_SECONDS = 5.0  # A round of requests takes about a second, and the median needs several.
MODELS = ("llama", "qwen")


def jobs(suite: Suite, run: Run) -> Jobs:
    """Return the jobs of the whole suite: those for `override()`, then those for `accelerate()`."""
    if not run.finds("transformers", needed_by="programs", package=TRANSFORMERS):
        return {}
    tasks = [task for task in suite.tasks if task not in accelerated.TASKS]
    if "lora" in tasks and not run.finds("peft", needed_by="programs, lora"):
        tasks.remove("lora")
    models = [x for x in suite.models if x in MODELS]
    overridden = {f"{x} {task}": partial(compare, x, task) for x in models for task in tasks}
    if not (every := overridden | accelerated.jobs(suite, run)):
        run.skip("programs", "none of these tasks runs on these models")
    return every


def compare(model: str, task: str) -> list[Row]:
    """Return torch's row and ours for each way of starting a program, and for its steady state."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        names = "rehearsal", "torch", "default", "copied", "background"
        processes = [stack.enter_context(with_empty_caches(root / name)) for name in names]
        for built in [process.submit(serving.build, model, task) for process in processes]:
            built.result()
        rehearsal, theirs, default, copied, background = processes
        program = f"{model} {task}"

        # Otherwise torch's process alone would wait for its libraries to be read from disk.
        serve(rehearsal, FIRST_LENGTHS)
        rehearsal.shutdown()
        first = serve(theirs, FIRST_LENGTHS)

        rows = compared(program, "empty caches", first, _first_requests(default))
        default.submit(serving.wait).result()
        shutil.copytree(root / "default/ours", root / "copied/ours", dirs_exist_ok=True)
        unseen = [serve(process, UNSEEN_LENGTHS) for process in (theirs, default)]
        rows += compared(program, "unseen lengths", *unseen)
        rows += compared(program, "steady", *_steady(theirs, default))
        theirs.shutdown()
        default.shutdown()

        rows += compared(program, "copied cache", first, _first_requests(copied))
        copied.shutdown()
        # This goes last, so that the compiling it leaves unfinished disturbs nothing.
        ours = _first_requests(background, tuning="background")
        return rows + compared(program, "empty caches, background", first, ours)


def _first_requests(process: Executor, **options: Any) -> list[Response]:
    """Override and serve the first requests. The first one's time includes `override()`."""
    return serve_after(process, partial(serving.override, options), FIRST_LENGTHS)


def _steady(*processes: Executor) -> list[list[Response]]:
    """Let the processes take turns, and return each one's medians at the first lengths."""
    outputs = {}

    def timer(name: str, process: Executor, length: int) -> float:
        seconds, outputs[name] = process.submit(serving.serve, length, pinned=True).result()
        return seconds

    timers: dict[str, timing.Timer] = {}
    for length in FIRST_LENGTHS:
        for index, process in enumerate(processes):
            name = f"{index} at {length}"
            timers[name] = partial(timer, name, process, length)
    medians = timing.interleave(timers, STEADY_SECONDS)
    responses = [Response(medians[name], outputs[name]) for name in timers]
    return [responses[index :: len(processes)] for index in range(len(processes))]
