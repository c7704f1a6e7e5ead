"""The table of jobs, and that the workers, their compilers and files end with the program."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.reference import ROOT, python
from tritongemm.runtime.compiling import workers

PROGRAM = """
import os, sys, time
from tritongemm.runtime.launching import building
from tritongemm.runtime.compiling import workers

workers.submit(building.build)
while not workers.start():
    time.sleep(0.05)
if not os.fork():  # As a DataLoader's does, this child outlives its parent.
    time.sleep(300)
sys.stdin.read()
"""


JOBS = """
import os, signal, time
from tritongemm.runtime.compiling import workers

workers.MAX_JOBS = workers.MAX_UNHURRIED = 2
# These are all queued while the workers import torch.
sleeps = [workers.submit(time.sleep, 0.5, key=x) for x in "ab"]
late, dropped = (workers.submit(time.monotonic, key=x) for x in "cd")
soon = [workers.submit(time.sleep, 0.5, key=x) for x in "ef"]
urgent = workers.submit(time.monotonic, key="g")
assert workers.submit(time.monotonic, key="c") is late
assert dropped.cancel() and not workers.find("d")
workers.hurry([urgent])
workers.hurry([*soon, urgent], workers.Urgency.SOON)
if not (child := os.fork()):  # It would wait for ever for its parent's jobs.
    signal.alarm(20)
    workers.finish()
    os._exit(bool(workers.find("a")))
assert os.waitpid(child, 0)[1] == 0
assert late.result() > urgent.result() + 0.9  # Both pairs of sleeps came between the two.

killed, raised = workers.submit(signal.raise_signal, signal.SIGKILL), workers.submit(int, "x")
saved = []
gpus = workers.submit(os.getenv, "CUDA_VISIBLE_DEVICES", save=lambda x: saved.append([x]))
workers.finish()
assert "killed" in str(killed.exception()) and "ValueError" in str(raised.exception())
assert gpus.result() == "" and saved == [[""]]
assert workers.submit(int, "1") is raised
workers.forget_ended()
assert workers.submit(int, "1").result() == 1

workers.submit(os.getpid, save=lambda _: saved.append(workers.submit(time.sleep, 0.2)))
workers.finish()
assert saved[-1].done()
assert "ZeroDivision" in str(workers.submit(int, key="h", save=lambda x: 1 / x).exception())
assert workers.submit(int, "2", key="i").result() == 2
"""


FORK_WHILE_STARTING = """
import os, subprocess, threading, time
from tritongemm.runtime.compiling import workers

fork_exec, is_starting = subprocess._fork_exec, threading.Event()
subprocess._fork_exec = lambda *args: is_starting.set() or time.sleep(1) or fork_exec(*args)
job = workers.submit(int, "1")
is_starting.wait()
read, write = os.pipe()
if not os.fork():  # As a DataLoader's does, this child lives as long as its parent.
    os.close(write)
    os.read(read, 1)
    os._exit(0)
assert job.result(timeout=300) == 1
"""


def test_a_job_is_pickled_before_its_caller_goes_on_to_change_it(monkeypatch):
    """The caller fills in a problem's cached properties, which would break a pickle under way."""
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers._pool, "wake", lambda: None)
    argument = {"m": 1}
    job = workers.submit(len, argument)
    argument["n"] = 2
    assert "pickle" in str(workers.submit(lambda: None).exception(timeout=0))
    assert workers._pool.queued == [job] and pickle.loads(job.work)() == 1


def test_where_no_thread_can_start_a_job_fails_and_nothing_waits_for_it(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert not workers.start()
    assert "interpreter shutdown" in str(workers.submit(int).exception(timeout=0))


def test_a_fork_while_the_workers_start_does_not_hold_them_up():
    python("-c", FORK_WHILE_STARTING)


def test_jobs_run_once_and_in_order_of_urgency_and_fail_alone():
    python("-c", JOBS)


def commands(marker):
    """The names of the living processes that have `marker` in their environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if marker.encode() in (process / "environ").read_bytes():
                found.append((process / "comm").read_text().strip())
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_build_ends_with_the_program(is_killed, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(scratch)}
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, process_group=0) as parent:
        try:
            wait_until(lambda: "cc1plus" in commands(f"TMPDIR={scratch}/"), 300)
            assert list(scratch.iterdir())
            parent.kill() if is_killed else parent.stdin.close()
            parent.wait()
            wait_until(lambda: not commands(f"TMPDIR={scratch}/"), 5)  # Less than a build.
            assert not list(scratch.iterdir())
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
