"""Building ``cuda_reference``. None of this needs a GPU."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ninja
import pytest
import torch
import triton

from cuda_reference import HOPPER_KERNELS, KERNELS, build
from cuda_reference.binding import configure
from cuda_reference.rungs import RUNGS

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")

# Prints a product, after checking that importing and building have no side effects.
USER = """
import os, sys, torch
environment = dict(os.environ)
import cuda_reference
product = cuda_reference.cpu_gemm(torch.ones(1, 3), torch.ones(3, 1))
assert dict(os.environ) == environment
assert not torch.cuda.is_initialized()
assert not {"tritongemm", "torch.utils.cpp_extension"} & set(sys.modules)
print(product.item())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty build cache."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cold cache"))
    return tmp_path / "cold cache" / "cuda_reference"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def start_user():
    return subprocess.Popen(
        [sys.executable, "-c", USER],
        cwd=build.SOURCES.parent,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        umask=0,
    )


def test_every_numbered_file_is_a_listed_rung():
    files = {str(path.relative_to(build.SOURCES)) for path in build.SOURCES.rglob("*.cu")}
    assert files == {
        f"{'hopper/' * (name in HOPPER_KERNELS)}{number}_{name}.cu"
        for number, name in enumerate(KERNELS + HOPPER_KERNELS, 1)
    }


@needs_nvcc
@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_compiles_and_links(kernel, capability):
    library, rung = build.cuda_library(capability), RUNGS[kernel]
    launches = [
        configure(library, kernel, tile, 1000, 3000, dtype)
        for tile in rung.tiles or [None]
        for dtype in rung.dtypes
    ]
    assert len({launch.kernel for launch in launches} - {None}) == len(launches)
    for launch in launches:
        assert 32 <= launch.threads_x * launch.threads_y <= 1024
        assert launch.dynamic_shared_bytes <= 64 * 1024  # The most that sm_75 gives a block.


@needs_nvcc
@pytest.mark.parametrize(
    ("kernel", "few", "many"),
    [
        ("wgmma", 3, 512),
        ("warp_specialized", 3, 512),
        ("persistent", 3, 131),
        ("clustered", 4, 130),
    ],
)
def test_the_blocks_of_the_hopper_rungs(kernel, few, many):
    library = build.hopper_library()
    for blocks, (m, n) in (few, (300, 8)), (many, (4096, 4096)):
        launch = configure(library, kernel, None, m, n, torch.float16, sms=131)
        assert launch.blocks == blocks
        assert launch.dynamic_shared_bytes <= 227 * 1024  # The most that sm_90 gives a block.


@needs_nvcc
def test_the_hopper_rungs_compile_to_their_ideas():
    tools = triton.knobs.nvidia
    listing = subprocess.check_output(
        [tools.cuobjdump.path, "-sass", build.hopper_library()._name],
        env={"PATH": os.path.dirname(tools.nvdisasm.path)},
        text=True,
    )
    for kernel in HOPPER_KERNELS:
        (code,) = (x for x in listing.split("Function : ") if kernel in x.partition("\n")[0])
        assert "UTMALDG" in code and "UTMASTG" in code  # TMA loads and stores.
        assert ("MULTICAST" in code) == (kernel == "clustered")
        # Four MMAs for each wait. Where ptxas doubts that that is safe, it waits after each.
        assert code.count("HGMMA.64x256x16") == 4 * code.count("WARPGROUP.DEPBAR") > 0
        assert "STL" not in code  # No register is spilled.


@needs_nvcc
def test_a_grid_that_is_too_large_is_refused():
    library = build.cuda_library((9, 0))
    launch = configure(library, "shared", 16, 33, 2**35, torch.float32)
    assert (launch.blocks, launch.threads_x, launch.threads_y) == (3 * 2**31, 16, 16)
    library.launch.restype = ctypes.c_char_p
    assert b"more tiles than a grid has blocks" in library.launch(launch, None, None)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def test_a_killed_build_leaves_nothing_and_two_processes_take_over(cache, tmp_path, monkeypatch):
    # A compiler that logs each link, and hangs in the first with half a library written.
    links, hung, temporary = tmp_path / "links", tmp_path / "hung", tmp_path / "temporary"
    compiler = f"""
        case "$*" in *-shared*)
            if [ ! -e {links} ]; then
                echo half > cpu.so
                mktemp
                echo $$ > {hung}
                echo killed > {links}
                exec sleep 60
            fi
            echo linked >> {links};;
        esac
        exec c++ "$@"
    """
    monkeypatch.setenv("CXX", str(script(tmp_path / "c++", compiler)))
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))

    with start_user() as victim:
        wait_until(lambda: links.exists() or victim.poll() is not None)
        os.killpg(victim.pid, signal.SIGKILL)
    killed_at = time.monotonic()
    wait_until(lambda: not is_running(int(hung.read_text())))
    assert time.monotonic() - killed_at < 30, "the compiler ran on"
    wait_until(lambda: [x.suffix for x in cache.iterdir()] == [".lock"])
    assert not list(temporary.glob("tmp.*"))

    users = [start_user(), start_user()]
    assert [user.communicate(timeout=300)[0] for user in users] == ["3.0\n", "3.0\n"]
    assert links.read_text().split() == ["killed", "linked"]
    # The users have a umask of 0.
    assert not any(x.stat().st_mode & 0o022 for x in (cache.parent, cache, *cache.iterdir()))

    # Once cached, the library needs no compiler, but an edited source does.
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.cpu_library.__wrapped__().cpu_gemm
    edited = shutil.copytree(build.SOURCES, tmp_path / "edited")
    (edited / "cpu.cpp").write_text("// Edited.")
    monkeypatch.setattr(build, "SOURCES", edited)
    with pytest.raises(RuntimeError, match="cannot find no-such-compiler: install g"):
        build.cpu_library.__wrapped__()


@pytest.fixture(scope="module")
def library_name():
    return Path(build.cpu_library()._name).name


@pytest.fixture
def planted(library_name, cache):
    """A cache that holds a library under the right name, which is not the one that we build."""
    library = cache / library_name
    cache.mkdir(parents=True)
    command = ["c++", "-shared", "-xc++", "-", "-o", library]
    subprocess.run(command, input="int planted;", text=True, check=True)
    for path in cache.parent, cache, library:
        path.chmod(0o755)
    return library


@pytest.mark.filterwarnings("ignore:cuda_reference. cannot keep libraries")
@pytest.mark.parametrize("mode", [0o775, 0o757], ids=oct)
@pytest.mark.parametrize("level", range(3), ids=["the library", "its folder", "the folder above"])
def test_what_others_can_write_is_not_loaded(level, mode, planted, monkeypatch):
    [planted, *planted.parents][level].chmod(mode)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="cannot find no-such-compiler"):
        build.cpu_library.__wrapped__()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_library_is_not_loaded(planted, monkeypatch):
    os.chown(planted, 12345, -1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="cannot find no-such-compiler"):
        build.cpu_library.__wrapped__()


def test_an_open_folder_is_left_alone_and_the_library_still_builds(planted, tmp_path, monkeypatch):
    planted.parent.chmod(0o1777)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    with pytest.warns(UserWarning, match=f"other users can write to {planted.parent}"):
        library = build.cpu_library.__wrapped__()
    assert library.cpu_gemm
    assert not Path(library._name).parent.exists()
    assert list(planted.parent.iterdir()) == [planted]


def test_a_read_only_cache_is_used_as_it_is(planted):
    for path in planted, planted.parent:
        path.chmod(0o555)
    assert build.cpu_library.__wrapped__().planted
    assert list(planted.parent.iterdir()) == [planted]


def test_a_failed_build_shows_the_compiler_output(cache, tmp_path, monkeypatch):
    (tmp_path / "cpu.cpp").write_text("#error a typing mistake")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)the cpu build failed.*a typing mistake"):
        build.cpu_library.__wrapped__()
    assert [x.suffix for x in cache.iterdir()] == [".lock"]


def test_missing_ninja(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("c++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ninja, "BIN_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"cannot find ninja: .*pip install ninja"):
        build.cpu_library.__wrapped__()


def test_missing_or_broken_nvcc(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="cannot find nvcc: install the CUDA toolkit"):
        build.cuda_library.__wrapped__((9, 0))

    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin" / "nvcc", "echo bad install >&2; exit 1")
    with pytest.raises(RuntimeError, match=r"(?s)nvcc does not work.*bad install"):
        build.cuda_library.__wrapped__((9, 0))
