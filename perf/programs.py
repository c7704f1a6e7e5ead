"""Whole programs in new processes: what `override()` costs at the start, and gains after it.

Each way of starting has a process of its own, and so has torch. They import and build their
models together, to save time, and then only one works at once.
"""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from perf import accelerated, serving, timing
from perf.comparing import compared, serve, with_empty_caches
from perf.measure import Row
from perf.serving import Response
from perf.suites import Suite

FIRST_LENGTHS = (37, 200, 700) if timing.ON_GPU else (3, 5)
# Four in the bucket of each first length, at the batch sizes of both generating and training.
UNSEEN_LENGTHS = (41, 48, 55, 62, 201, 208, 229, 250, 601, 640, 701, 750) if timing.ON_GPU else (4,)
STEADY_SECONDS = 5.0
MODELS = ("llama", "qwen")


def jobs(suite: Suite, skipped: list[str]) -> dict[str, Callable[[], list[Row]]]:
    if not importlib.util.find_spec("transformers"):
        skipped.append("programs: transformers is not installed (the 'models' extra has it)")
        return {}
    tasks = [task for task in suite.tasks if task not in accelerated.TASKS]
    if "lora" in tasks and not importlib.util.find_spec("peft"):
        skipped.append("programs, lora: peft is not installed")
        tasks.remove("lora")
    models = [x for x in suite.models if x in MODELS]
    overridden = {f"{x} {task}": partial(compare, x, task) for x in models for task in tasks}
    if not (every := overridden | accelerated.jobs(suite, skipped)):
        skipped.append("programs: none of these tasks runs on these models")
    return every


def compare(model: str, task: str) -> list[Row]:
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
        # Last, so that the compiling it leaves unfinished disturbs nothing.
        ours = _first_requests(background, tuning="background")
        return rows + compared(program, "empty caches, background", first, ours)


def _first_requests(process: Executor, **options: Any) -> list[Response]:
    """The call to `override()` counts as part of the first."""
    seconds = process.submit(serving.override, options).result()
    first, *rest = serve(process, FIRST_LENGTHS)
    return [first._replace(seconds=seconds + first.seconds), *rest]


def _steady(*processes: Executor) -> list[list[Response]]:
    """For each process, the median at each of the first lengths. They take turns."""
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
