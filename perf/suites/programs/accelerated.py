"""The cases of `programs` for `accelerate()`, beside eager torch, `torch.compile` and Liger.

Each provider has a process of its own, since Liger patches transformers for good. They build their
models together, warm up one after another, and then take turns.
"""

import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from perf.measuring import timing
from perf.measuring.cases import Suite
from perf.measuring.device import ON_GPU
from perf.measuring.processes import new_process
from perf.measuring.rows import OURS, Row
from perf.measuring.runner import Jobs, Run
from perf.suites.programs import serving
from perf.suites.programs.comparing import compared, serve, serve_after, with_empty_caches

SECONDS = 4.0  # One case is sampled for this long, which is enough for several rounds.
EARLY_REQUESTS = 10 if ON_GPU else 1


class Task(NamedTuple):
    """A program, the size of its requests, and the models that it is run on."""

    program: str
    batch: int
    length: int
    models: tuple[str, ...]


TASKS = {
    "accelerate-generate": Task("generate", batch=1, length=200, models=("llama", "qwen")),
    "accelerate-train": Task("train", batch=4, length=2048, models=("qwen", "llama-8b")),
}


def jobs(suite: Suite, run: Run) -> Jobs:
    chosen = [(x, y) for y in TASKS for x in TASKS[y].models if y in suite.tasks]
    chosen = [(model, task) for model, task in chosen if model in suite.models]
    providers = ["torch", OURS]
    if chosen and not ON_GPU:
        run.skip("programs, torch.compile and Liger", "they are timed only on a GPU")
    elif chosen:
        providers.append("torch.compile")
        if run.finds("liger_kernel", needed_by="programs, Liger", package="liger-kernel"):
            providers.append("liger")
    return {f"{x} {task}": partial(compare, x, TASKS[task], providers) for x, task in chosen}


def compare(model: str, task: Task, providers: list[str]) -> list[Row]:
    task = task if ON_GPU else task._replace(length=3)
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        processes = {
            name: stack.enter_context(with_empty_caches(root) if name == OURS else new_process())
            for name in providers
        }
        builds = [
            process.submit(serving.build, model, task.program, provider=name, batch=task.batch)
            for name, process in processes.items()
        ]
        for build in builds:
            build.result()
        rows = starts(model, task, processes)
        for process in processes.values():
            process.submit(serving.warm, task.length).result()
        return rows + measure(model, task, processes)


def starts(model: str, task: Task, processes: Mapping[str, Executor]) -> list[Row]:
    """Compare the first request with empty caches, and those that follow it at once.

    Our first includes `accelerate()`, so that no work which that call starts goes untimed.
    """
    lengths, program = [task.length] * (1 + EARLY_REQUESTS), f"{model} {task.program}"
    theirs = serve(processes["torch"], lengths)
    ours = serve_after(processes[OURS], serving.accelerate, lengths)
    rows = compared(program, "accelerate, first", theirs[:1], ours[:1])
    return rows + compared(program, "accelerate, next", theirs[1:], ours[1:])


def measure(model: str, task: Task, processes: Mapping[str, Executor]) -> list[Row]:
    """Let the warm processes take turns, and return a row for each. torch's must be the first."""
    turns: dict[str, serving.Turn] = {}

    def timer(name: str) -> float:
        turns[name] = processes[name].submit(serving.take_turn, task.length).result()
        return turns[name].response.seconds

    seconds = timing.interleave({name: partial(timer, name) for name in processes}, SECONDS)
    rows: list[Row] = []
    for name, (response, peak) in turns.items():
        ratio = seconds["torch"] / seconds[name]
        rows.append(
            {"case": "accelerate", "dtype": f"bfloat16 {model} {task.program}", "provider": name}
            | {"s": seconds[name], "requests/s": 1 / seconds[name], "ratio": ratio, "peak MB": peak}
            | serving.check([turns["torch"].response], [response])
        )
        summary = f"{model} {task.program}, {name}: ratio {ratio:.3f}, peak {peak:.0f} MB"
        tqdm.write(summary, file=sys.stderr)
    return rows
