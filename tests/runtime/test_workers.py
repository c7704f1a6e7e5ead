"""The workers, their compilers and their temporary files all end with the program."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.reference import ROOT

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
