"""Turning the C++ runner on. Without a GPU, its launches go to Triton's interpreter."""

import functools

from tests.reference import ON_GPU
from tests.runtime import interpreting_driver
from tritongemm.models.override import aten
from tritongemm.runtime.launching import building, driver, native
from tritongemm.tuning import folder

REMEMBER = native.remember  # From before conftest.py replaces it for each test.


@functools.cache
def _load(library):
    return building.load(library.read_bytes()[: -folder.CHECKSUM_BYTES])


def _remember(call, executable):
    if (program := executable.program) and not ON_GPU:
        program.linked = interpreting_driver.linked(program, call, executable)
    REMEMBER(call, executable)


def turn_on(library, monkeypatch):
    """It learns calls until the test ends. It stays connected, to `override()` too, for good."""
    if not ON_GPU:
        monkeypatch.setattr(driver, "library", lambda: interpreting_driver.LIBRARY)
    if not native.module:
        native._connect(_load(library), on_cpu=not ON_GPU)
    monkeypatch.setattr(native, "remember", _remember)


def turn_on_for_our_functions(library, monkeypatch):
    """This leaves nothing behind, so later tests of `override()` still meet its Python kernels."""
    for name in "module", "run_public", "run_below_autograd":
        monkeypatch.setattr(native, name, getattr(native, name))  # To be restored.
    monkeypatch.setattr(native, "listeners", [])
    monkeypatch.setattr(aten, "_has_been_on", False)  # Or it would register the runner's kernels.
    turn_on(library, monkeypatch)
