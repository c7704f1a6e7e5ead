"""Runs jobs in other processes, so that compiling does not hold the caller's GIL.

The workers never run the user's `__main__`, see no GPU, and end when this process does, even in the
middle of a job. Urgent jobs overtake the others. `ProcessPoolExecutor` offers none of that.
"""

import concurrent.futures
import contextlib
import enum
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from tritongemm.compat import sources

log = logging.getLogger("tritongemm")

IDLE_SECONDS = 60  # After so long without a job, the workers end and free their memory.
# So many jobs run at once while no caller is waiting: the C++ runner's build, and two more.
MAX_UNHURRIED = 3
MAX_JOBS = 16  # So many run while a caller is waiting. No tuning needs more binaries.
# The garbage collector would make importing torch take a fifth longer.
_LAUNCH = "import gc; gc.disable(); from tritongemm.runtime.compiling import worker; worker.main()"


class WorkerError(RuntimeError):
    """A job raised an error, or the process that was to run it has died."""


class Urgency(enum.IntEnum):
    """How soon a job is needed. Any that is needed at all lets the workers use every core."""

    NONE = 0  # A later call may need it.
    SOON = 1  # A call is about to need it, or runs a slower kernel meanwhile.
    NOW = 2  # A caller is waiting for it.


class Job(Future[Any]):
    """Work for a worker. It can be cancelled until one has started on it."""

    def __init__(self, work: Callable[[], Any], save: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.save, self.urgency = save, Urgency.NONE
        # The pool's thread cannot pickle it: the caller goes on filling in its cached properties.
        try:
            self.work = sources.pickled(work)
        except Exception as error:
            self.finish(None, f"{type(error).__name__}: {error}")

    def finish(self, result: Any, fault: str | None) -> None:
        """Save the result and wake those who wait for it, or fail with this fault."""
        if fault:
            return self.set_exception(WorkerError(fault))
        try:
            if self.save:  # A callback would run only after the job's waiters had woken.
                self.save(result)
        except Exception as error:
            return self.set_exception(WorkerError(f"{type(error).__name__}: {error}"))
        self.set_result(result)


def _cores() -> int:
    """Return this rank's share of the cores. torchrun says how many ranks the host has."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return len(os.sched_getaffinity(0)) // max(int(ranks) if ranks.isdigit() else 1, 1)


class _Pool:
    """The table of jobs, and the thread that sends them to `worker.py` and reads the answers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: dict[Hashable, Job] = {}
        self.queued: list[Job] = []
        self.is_serving = self.is_ready = False
        self.bell, self.bell_pull = Pipe(duplex=False)
        self.connection: Connection | None = None

    def wake(self) -> None:
        """Have the thread look at the queue, and start it if need be. The lock must be held."""
        if not self.is_serving:
            self.is_serving = True
            try:
                threading.Thread(target=self._serve, name="tritongemm workers", daemon=True).start()
            except RuntimeError as error:  # From Python 3.12, none starts in an exit handler.
                self.is_serving = False
                while self.queued:
                    self.queued.pop().finish(None, f"the workers could not be started ({error})")
        elif not self.bell.poll():
            self.bell_pull.send(None)

    def _serve(self) -> None:
        running: dict[int, Job] = {}
        ours = ending = None
        try:
            with _starting:
                ours, theirs = Pipe()
                self.connection, ending = ours, _start(theirs)
            ours.recv()
            self.is_ready = True
            self._exchange(ours, running)
        except Exception as error:
            with self.lock:
                lost = [x for x in self.queued if x.set_running_or_notify_cancel()]
                self.queued, self.is_serving, self.is_ready = [], False, False
            for job in *running.values(), *lost:
                job.finish(None, f"the worker processes stopped ({error!r})")
        finally:
            if ours:
                ours.close()
            if ending:
                ending()

    def _exchange(self, connection: Connection, running: dict[int, Job]) -> None:
        """Send jobs and read their answers, until there has been none for a while."""
        while True:
            # Answers come first, or each side could wait for the other to read.
            while not connection.poll() and (job := self._next(running.values())):
                if job.set_running_or_notify_cancel():
                    running[id(job)] = job
                    connection.send((id(job), job.work))
            ready = wait([connection, self.bell], IDLE_SECONDS)
            if self.bell in ready:
                self.bell.recv()
            if connection in ready:
                number, result, fault = connection.recv()
                running[number].finish(result, fault)
                del running[number]
            with self.lock:
                if not (ready or running or self.queued):
                    self.is_serving = self.is_ready = False
                    return

    def _next(self, running: Collection[Job]) -> Job | None:
        """Dequeue the first of the most urgent jobs, if there is room for one more."""
        with self.lock:
            is_hurried = any(x.urgency for x in (*running, *self.queued))
            # Two even on one core, or the runner's build would hold up every kernel.
            limit = max(min(_cores(), MAX_JOBS if is_hurried else MAX_UNHURRIED), 2)
            self.queued.sort(key=lambda job: -job.urgency)
            return self.queued.pop(0) if self.queued and len(running) < limit else None


def _start(socket: Connection) -> Callable[[], Any]:
    """Start the workers, and return what ends them. That is also called when this process exits.

    If this process is killed, they notice that the socket has closed, and end by themselves.
    """
    scratch = tempfile.mkdtemp(prefix="tritongemm-")
    command = [sys.executable, "-P", "-c", _LAUNCH]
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
# A fork waits for this. Its child would keep `Popen`'s pipe open, and `Popen` would wait for it.
_starting = threading.Lock()
_warned = False


def _after_fork() -> None:
    """Give a forked child a pool of its own. It must not keep the parent's workers alive."""
    global _pool
    _starting.release()
    if _pool.connection:
        _pool.connection.close()
    _pool = _Pool()


os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_after_fork
)


def submit(
    function: Callable[..., Any],
    *args: Any,
    key: Hashable = None,
    save: Callable[[Any], None] | None = None,
) -> Job:
    """Return the job under `key`, which is the function by default. Queue one if there is none.

    `save` is given the result in this process, even if no caller ever asks for it.
    """
    with _pool.lock:
        if not (job := find(key or function)):
            job = _pool.jobs[key or function] = Job(partial(function, *args), save)
            if not job.done():
                _pool.queued.append(job)
                _pool.wake()
        return job


def find(key: Hashable) -> Job | None:
    """Return the job under a key, even one that has ended or failed, unless it was cancelled."""
    job = _pool.jobs.get(key)
    return job if job and not job.cancelled() else None


def forget(key: Hashable) -> None:
    """Take a job off the table, so that its key can be used again. The job itself goes on."""
    with _pool.lock:
        _pool.jobs.pop(key, None)


def forget_ended() -> None:
    """Take the jobs that have ended off the table, so that a failed one may be tried again."""
    with _pool.lock:
        _pool.jobs = {key: job for key, job in _pool.jobs.items() if not job.done()}


def start() -> bool:
    """Start the workers, and return whether they are ready. They take seconds to import torch."""
    with _pool.lock:
        _pool.wake()
        return _pool.is_ready


def hurry(jobs: Collection[Any], urgency: Urgency = Urgency.NOW) -> None:
    """Move jobs ahead of all that are less urgent."""
    with _pool.lock:
        for job in jobs:
            if urgency > job.urgency and not job.done():
                job.urgency = urgency
                _pool.wake()


def finish() -> None:
    """Wait for every job, and for those that their results lead to."""
    while True:
        with _pool.lock:  # A job that ends meanwhile cannot then add others unseen.
            jobs = [job for job in _pool.jobs.values() if not job.done()]
        if not jobs:
            return
        hurry(jobs)
        concurrent.futures.wait(jobs)


def warn_once(cause: str) -> None:
    """Log the first failure of background work as a warning, and later ones only for debugging."""
    global _warned
    level, _warned = logging.DEBUG if _warned else logging.WARNING, True
    log.log(level, "%s; results are not affected, only speed", cause)
