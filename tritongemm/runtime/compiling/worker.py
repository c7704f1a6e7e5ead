"""The process that workers are forked from. Its arguments are SOCKET and SCRATCH.

It imports torch and Triton once. It forks a worker only for a job that finds none free, so there
are never more workers than there have been jobs at once.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from multiprocessing.connection import Connection, wait
from typing import Any

from tritongemm.compat import compiler

NICENESS = 10  # The user's own threads come first.
ENDING_SECONDS = 1  # Far more than a process takes to die.


def _work(jobs: Connection, parent: Connection) -> None:
    """Run jobs in a worker, and answer each with its result or its fault."""
    parent.close()
    os.nice(NICENESS)
    while True:
        job = jobs.recv_bytes()
        try:
            jobs.send((pickle.loads(job)(), None))
        except Exception as error:
            jobs.send((None, f"{type(error).__name__}: {error}"))


def _fork(parent: Connection) -> Connection:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with theirs:
        context.Process(target=_work, args=(theirs, parent)).start()
    return ours


def serve(parent: Connection) -> None:
    """Tell the parent that we are ready, and then hand its jobs to workers.

    The parent sends (number, job), and is answered with (number, result, fault or None).
    """
    free: list[Any] = []
    busy: dict[Any, int] = {}  # The number of the job that each worker is running.
    parent.send(None)
    while True:
        readable: list[Any] = wait([*free, *busy, parent])
        for ready in readable:
            if ready is parent:
                number, job = parent.recv()
                worker = free.pop() if free else _fork(parent)
                worker.send_bytes(job)
                busy[worker] = number
            elif ready in free:  # A free worker's connection is readable only if it has died.
                free.remove(ready)
            else:
                worker, number = ready, busy.pop(ready)
                try:
                    outcome = worker.recv()
                    free.append(worker)
                except (EOFError, OSError):
                    outcome = None, "a worker process was killed"
                parent.send((number, *outcome))


def _end(scratch: str) -> None:
    """End the workers and the compilers that they started, and delete their files."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # This process has to outlast the others.
    os.killpg(0, signal.SIGTERM)
    for worker in multiprocessing.active_children():
        worker.join(ENDING_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Serve until the parent ends. The garbage collector was turned off for the imports."""
    try:
        compiler.warm_up()
        gc.freeze()  # Or each worker's collector would go through all of torch, and copy its pages.
        gc.enable()
        serve(Connection(int(sys.argv[1])))
    finally:
        _end(scratch=sys.argv[2])
