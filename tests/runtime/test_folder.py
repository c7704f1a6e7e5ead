"""The cache folder: where it is, who may write it, and what is loaded from it."""

import errno
import os
from pathlib import Path

import pytest
import triton

from tests.calls import plain
from tests.reference import ROOT
from tritongemm.compat import compiler
from tritongemm.runtime import loading
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.launching import building, native
from tritongemm.tuning import folder
from tritongemm.tuning.cost import estimates

NAME, CODE = Path("runners", "library"), b"machine code"


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    monkeypatch.setattr(folder, "_warned", False)


def test_a_relative_folder_stays_where_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", tmp_path.name)
    monkeypatch.chdir(tmp_path.parent)
    assert folder.path() == tmp_path
    monkeypatch.chdir(ROOT)
    assert folder.path().absolute() == tmp_path


def test_what_we_make_is_private_under_any_umask(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path / "new/cache"))
    umask = os.umask(0)
    try:
        folder.write_code(NAME, CODE)
    finally:
        os.umask(umask)
    assert [x.stat().st_mode & 0o077 for x in tmp_path.rglob("*")] == [0] * 4
    assert folder.read_code(NAME) == CODE


@pytest.mark.parametrize(
    ("place", "mode"),
    [(NAME, 0o666), (NAME, 0o660), ("runners", 0o770), ("runners", 0o1777), (".", 0o777)],
)
def test_code_that_others_can_write_is_not_read(place, mode, caplog):
    folder.write_code(NAME, CODE)
    (folder.path() / place).chmod(mode)
    assert folder.read_code(NAME) == folder.read_code(NAME) == b""
    (warning,) = caplog.messages
    assert f"{folder.path() / place} (other users can write to it)" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("place", [NAME, "runners"])
def test_another_users_code_is_not_read(place):
    folder.write_code(NAME, CODE)
    os.chown(folder.path() / place, 12345, -1)
    assert folder.read_code(NAME) == b""


def test_a_runner_in_an_open_folder_is_not_loaded(monkeypatch):
    folder.write_code(building.file(), CODE)
    (folder.path() / "runners").chmod(0o777)
    for name in "module", "_failure":
        monkeypatch.setattr(native, name, None)
    workers.forget(building.build)  # An earlier test's build would be loaded, and rightly.
    monkeypatch.setattr(building, "load", pytest.fail)
    native.start(build=False)
    assert native.why_not_in_use()


def test_an_open_folder_of_our_own_is_closed_and_emptied_of_code_by_the_next_write():
    suspect, notes = NAME.with_name("ab" * 8), NAME.with_name("notes.txt")
    for name in suspect, notes:
        folder.write_code(name, CODE)
    (folder.path() / "runners").chmod(0o775)
    folder.write_code(NAME, CODE)
    assert [folder.read_code(name) for name in (NAME, suspect, notes)] == [CODE, b"", CODE]


def test_a_read_only_image_is_read():
    folder.write_code(NAME, CODE)
    for place, mode in (NAME, 0o444), ("runners", 0o555), (".", 0o555):
        (folder.path() / place).chmod(mode)
    assert folder.read_code(NAME) == CODE


def test_a_full_disk_is_named(monkeypatch, tmp_path):
    def compile(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "compile", compile)
    monkeypatch.setattr(compiler, "_Source", lambda _: None)  # The interpreter has no sources.
    problem = plain(90, 64, 64, 64)
    (wanted,) = loading.specialisations(problem, estimates.ranked(problem)[0]).values()
    with pytest.raises(OSError, match=f"No space left.*{tmp_path}.*TRITON_CACHE_DIR"):
        compiler.compile(wanted)
