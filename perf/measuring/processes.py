"""New Python processes, for what cannot be measured in the sweep's own.

This module imports neither Triton nor tritongemm, so a process has its variables before they do.
"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager


def new_process(**variables: str) -> Executor:
    """Return one process with these environment variables. It starts with its first task."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_set_variables, initargs=(variables,))


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Pin this thread to the core that all our processes are timed on, since cores differ."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
