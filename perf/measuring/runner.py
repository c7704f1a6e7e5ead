"""Runs the jobs of the chosen suites, behind one progress bar."""

import importlib.util
import pkgutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
from tqdm import tqdm

import tritongemm
from perf.measuring import first_calls
from perf.measuring.cases import Case, Suite
from perf.measuring.rows import Row
from tritongemm.runtime import choosing

Jobs = dict[str, Callable[[], list[Row]]]  # Each measures one case, and is known by its label.


@dataclass
class Run:
    """What the suites of one sweep share."""

    chosen: Collection[str] = ()  # The providers that --provider named.
    skipped: list[str] = field(default_factory=list)  # What was not measured, and why.
    resources: ExitStack = field(default_factory=ExitStack)  # They are closed when the sweep ends.

    def skip(self, what: str, reason: str) -> None:
        """Note that something was not measured. The user is told once, at the end."""
        if (note := f"{what}: {reason}") not in self.skipped:
            self.skipped.append(note)

    def finds(self, module: str, *, needed_by: str, package: str | None = None) -> bool:
        """Say whether an optional module is installed, and if not, note what is skipped for it."""
        if importlib.util.find_spec(module):
            return True
        self.skip(needed_by, f"{package or module} is not installed")
        return False


def for_each_case(suite: Suite, compare: Callable[[Case], list[Row]]) -> Jobs:
    """Return the jobs that call `compare` on each of a suite's cases."""
    return {f"{case.label} {case.number_format}": partial(compare, case) for case in suite.cases()}


def measure(suites: Mapping[str, Suite], run: Run, save: Callable[[str, list[Row]], None]) -> None:
    """Measure the suites, and pass the name and the rows of each to `save` as soon as it ends."""
    # No tile stands in for another here, so the kernel that is checked is the one that is timed.
    with run.resources, patch.object(choosing, "interim", return_value=None):
        work = {
            name: pkgutil.resolve_name(suites[name].jobs)(suites[name], run)
            for name in sorted(suites, key=lambda name: suites[name].runs_last)
        }
        total = sum(map(len, work.values()))
        with tritongemm.options(strict=True), tqdm(total=total, leave=False) as progress:
            for name, jobs in work.items():
                if rows := _measure_suite(name, suites[name], jobs, run, progress):
                    save(name, rows)


def _measure_suite(name: str, suite: Suite, jobs: Jobs, run: Run, progress: tqdm) -> list[Row]:
    rows = []
    with ExitStack() as stack:
        if suite.first_call:
            stack.enter_context(first_calls.empty_store())
            progress.set_description(f"{name}, first calls")
            first_calls.make_shuffled(suite.cases(), pkgutil.resolve_name(suite.first_call))
        for label, job in jobs.items():
            progress.set_description(f"{name} {label}")
            try:
                rows += job()
            except torch.OutOfMemoryError:
                run.skip(f"{name} {label}", "does not fit in memory")
            progress.update()
    return rows
