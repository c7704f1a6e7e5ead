"""`python -m tritongemm.runtime.worker SOCKET`: the process that workers are forked from.

It imports torch and Triton once. Each job then gets a process of its own, so an idle program has
no workers, and a compiler that crashes loses one job.
"""

import multiprocessing
import os
import pickle
import signal
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from tritongemm.compat import compiler

NICENESS = 10  # The user's own threads come first.


def _work(job: bytes, answers: Connection, parent: Connection) -> None:
    parent.close()
    os.nice(NICENESS)
    try:
        function, args = pickle.loads(job)
        answers.send((function(*args), None))
    except Exception as error:
        answers.send((None, f"{type(error).__name__}: {error}"))


def serve(parent: Connection) -> None:
    """Takes (number, pickled job), and answers (number, result, what went wrong)."""
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[int, BaseProcess]] = {}
    while True:
        for ready in wait([parent, *running]):
            if ready is parent:
                number, job = parent.recv()
                answer, answers = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, answers, parent))
                process.start()
                answers.close()
                running[answer] = number, process
                continue
            number, worker = running.pop(ready)
            try:
                outcome = ready.recv()  # type: ignore[union-attr]
            except (EOFError, OSError):
                outcome = None, "a worker process was killed"
            parent.send((number, *outcome))
            worker.join()


if __name__ == "__main__":
    try:
        compiler.warm_up()
        serve(Connection(int(sys.argv[1])))
    finally:  # The parent has gone. So do the workers, and the compilers that they started.
        os.killpg(0, signal.SIGKILL)
