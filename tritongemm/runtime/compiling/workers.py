"""Runs jobs in other processes, so that compiling does not hold the caller's GIL.

The workers never run the user's `__main__`, see no GPU, and end when this process does.
"""

import contextlib
import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

from tritongemm.compat import sources

log = logging.getLogger("tritongemm")

T = TypeVar("T")

IDLE_SECONDS = 60  # Then they all end, and free their memory.
MAX_UNHURRIED = 3  # Jobs at once that no caller is waiting for: the runner's build, and two more.
MAX_JOBS = 16  # More than one tuning has binaries.


class WorkerError(RuntimeError):
    pass


def _cores() -> int:
    """This rank's share. torchrun says how many ranks the host has."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return len(os.sched_getaffinity(0)) // max(int(ranks) if ranks.isdigit() else 1, 1)


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.queued: dict[Future[Any], tuple[Any, ...]] = {}
        self.hurried: set[Future[Any]] = set()
        self.is_serving = self.is_ready = False
        self.bell, self.bell_pull = Pipe(duplex=False)
        self.connection: Connection | None = None

    def wake(self) -> None:
        """With the lock held."""
        if not self.is_serving:
            self.is_serving = True
            threading.Thread(target=self._serve, name="tritongemm workers", daemon=True).start()
        elif not self.bell.poll():
            self.bell_pull.send(None)

    def _serve(self) -> None:
        running: dict[int, Future[Any]] = {}
        ours, theirs = Pipe()
        self.connection, ending = ours, None
        try:
            ending = _start(theirs)
            ours.recv()
            self.is_ready = True
            self._exchange(ours, running)
        except Exception as error:
            with self.lock:
                lost, self.queued = [*running.values(), *self.queued], {}
                self.is_serving = self.is_ready = False
            for future in lost:
                future.set_exception(WorkerError(f"the worker processes stopped ({error!r})"))
        finally:
            ours.close()
            if ending:
                ending()

    def _exchange(self, connection: Connection, running: dict[int, Future[Any]]) -> None:
        numbers = itertools.count()
        while True:
            # Answers come first, or each side could wait for the other to read.
            while not connection.poll() and (taken := self._next(len(running))):
                number = next(numbers)
                running[number], job = taken
                connection.send((number, sources.pickled(job)))
            ready = wait([connection, self.bell], IDLE_SECONDS)
            if self.bell in ready:
                self.bell.recv()
            if connection in ready:
                number, result, fault = connection.recv()
                future = running.pop(number)
                if fault:
                    future.set_exception(WorkerError(fault))
                else:
                    future.set_result(result)
            with self.lock:
                if not (ready or running or self.queued):
                    self.is_serving = self.is_ready = False
                    return

    def _next(self, busy: int) -> tuple[Future[Any], Any] | None:
        with self.lock:
            self.hurried = {x for x in self.hurried if not x.done()}
            futures = [x for x in self.queued if x in self.hurried] or list(self.queued)
            # Two even on one core, or the runner's build would hold up every kernel.
            limit = max(min(_cores(), MAX_JOBS if self.hurried else MAX_UNHURRIED), 2)
            return (futures[0], self.queued.pop(futures[0])) if futures and busy < limit else None


def _start(socket: Connection) -> Callable[[], Any]:
    """Start the workers, and return what ends them. That is also called when this process exits.

    If this process is killed, they notice that the socket has closed, and end by themselves.
    """
    scratch = tempfile.mkdtemp(prefix="tritongemm-")
    command = [sys.executable, "-P", "-m", "tritongemm.runtime.compiling.worker"]
    variables = {
        "TMPDIR": scratch,  # A compiler that is killed leaves its files there.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",  # A process with threads cannot be forked safely.
    }
    with socket:
        process = subprocess.Popen(
            [*command, str(socket.fileno()), scratch],
            env=os.environ | variables,
            pass_fds=[socket.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Out of reach of Ctrl-C, and a group that ends as one.
        )
    return weakref.finalize(process, _end, process, scratch, os.getpid())


def _end(process: subprocess.Popen[bytes], scratch: str, parent: int) -> None:
    if os.getpid() == parent:  # A forked child runs its parent's exit handlers too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        shutil.rmtree(scratch, ignore_errors=True)


_pool = _Pool()
_warned = False


def _after_fork() -> None:
    """The workers are the parent's. They must not live on for the child's sake."""
    global _pool
    if _pool.connection:
        _pool.connection.close()
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)


def submit(function: Callable[..., T], *args: Any) -> Future[T]:
    """If the job fails in any way, the future holds a WorkerError."""
    future: Future[T] = Future()
    with _pool.lock:
        _pool.queued[future] = function, args
        _pool.wake()
    return future


def start() -> bool:
    """Whether they are ready. They take a few seconds to import torch."""
    with _pool.lock:
        _pool.wake()
        return _pool.is_ready


def withdraw(future: Future[Any]) -> bool:
    """False if its job has been started."""
    with _pool.lock:
        if _pool.queued.pop(future, None) is None:
            return False
    future.cancel()
    future.set_running_or_notify_cancel()  # Or another thread would wait for it for ever.
    return True


def hurry(futures: list[Future[Any]]) -> None:
    """A caller is waiting for these, so they go first. Meanwhile jobs may have all the cores."""
    with _pool.lock:
        if futures:
            _pool.hurried.update(futures)
            _pool.wake()


def warn_once(cause: str) -> None:
    global _warned
    level, _warned = logging.DEBUG if _warned else logging.WARNING, True
    log.log(level, "%s; results are not affected, only speed", cause)
