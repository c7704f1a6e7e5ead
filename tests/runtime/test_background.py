"""`tuning="background"`, the workers, `wait()`, `stats()` and the cache folder.

Each test is a program of its own. Without a GPU its launches go to the stand-in driver.
"""

import shutil

import pytest
import torch

import tritongemm
from tests.reference import ROOT, assert_right, python, randn
from tritongemm.runtime import statistics
from tritongemm.tuning import folder

PREAMBLE = """
import os, signal, sys, tempfile, time, torch, tritongemm as tg
from tests.reference import DEVICE, ON_GPU, assert_right, randn
from tests.runtime import stand_in
from tests.spying import record_launches
from tritongemm.compat import compiler
from tritongemm.runtime import choosing, native, workers
from tritongemm.tuning import store, timing

print("main", flush=True)
if not ON_GPU:
    stand_in.install(tempfile.mkdtemp(dir=os.path.dirname(__file__)), lambda *_: None)
    timing.measure = lambda problem, programs: dict.fromkeys(programs, 1e-5)
compile_ahead, choosing._compile_ahead = choosing._compile_ahead, lambda _: None
native._failure, launches = "it is not under test", record_launches()
tg.tuning.cost.SHORT_LIST = 4
a, b = randn(200, 1024, dtype=torch.bfloat16), randn(1024, 1024, dtype=torch.bfloat16)

def is_ours(rows=200, function=tg.mm):
    launches.clear()
    result = function(a[:rows], b)
    if ON_GPU or not launches:
        assert_right(result, a[:rows], b)
    return bool(launches)

def until_ours(*args):
    deadline = time.monotonic() + 300
    while not is_ours(*args):
        assert time.monotonic() < deadline
        time.sleep(0.1)

def group():
    children = open(f"/proc/self/task/{pool_thread().native_id}/children").read().split()
    return int(children[0]) if children else time.sleep(0.05) or group()

def pool_thread():
    import threading
    return next(x for x in threading.enumerate() if x.name == "tritongemm workers")
"""
BACKGROUND = {"TRITONGEMM_TUNING": "background", "TRITONGEMM_STRICT": "0", "TRITON_INTERPRET": None}


@pytest.fixture
def program(tmp_path):
    def run(code, **variables):
        script = tmp_path / "program.py"
        script.write_text(PREAMBLE + code)
        done = python(script, PYTHONPATH=str(ROOT), **BACKGROUND | variables)
        assert done.stdout.count("main") == 1, "a worker ran the user's script"
        return done

    return run


def test_torch_stands_in_until_our_kernel_is_ready_and_only_wait_times(program):
    program("""
compile, compiler.compile = compiler.compile, None  # Nothing is compiled in this process.
assert not is_ours()
assert [row.ran_by for row in tg.stats()] == ["torch"]
until_ours()
assert all(is_ours(rows) for rows in (129, 201, 255))
assert not store.files() and "not yet timed" in tg.stats()[-1].why
assert tg.stats()[-1].compile_seconds > 0
compiler.compile = compile
assert not is_ours(rows=5)
tg.wait()
assert is_ours(rows=5) and len(store.files()) == 2
assert "from the tuning store" in repr(tg.plan(a[:130], b))
assert "while our kernel" in str(tg.stats())
""")


def test_a_bucket_that_is_called_once_is_saved_for_the_next_process(program):
    program("""
assert not is_ours()
deadline = time.monotonic() + 300
while not tg.runtime.binaries._binaries and time.monotonic() < deadline:
    time.sleep(0.1)
workers.submit(os.getpid).result()  # Its answer comes after the saving ends.
""")
    assert list(folder.path().glob("binaries/*"))


def test_stats_drop_not_yet_timed_once_it_has_been(program):
    program("""
tg.tuning.cost.SHORT_LIST = 1
until_ours()
tg.wait()
assert [row.why[:11] for row in tg.stats() if row.ran_by != "torch"] == ["the fastest"]
""")


def test_torch_stops_standing_in_when_it_turns_to_tf32(program):
    program("""
tg.models.aten.BACKENDS = (DEVICE.upper(),)
workers.submit = lambda *_: workers.Future()
a, b = a.float(), b.float()
with tg.override(precision="ieee"):
    torch.mm(a, b)
    assert not launches
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.mm(a, b)
assert launches
""")


def test_under_an_override(program):
    program("""
tg.models.aten.BACKENDS = (DEVICE.upper(),)

@tg.override()
def overridden(a, b):
    return torch.mm(a, b)

for _ in range(3):
    overridden(a[:1], b)
assert not launches
with tg.options(strict=True):
    assert is_ours(1, overridden)
assert not is_ours(function=overridden)
until_ours(200, overridden)
""")


def test_a_second_size_starts_compiling_for_the_others(program):
    code = """
from tritongemm.runtime import binaries
choosing._compile_ahead = compile_ahead
assert is_ours() and not binaries._jobs
assert is_ours(rows=100)
ahead = set(binaries._jobs) | set(binaries._binaries)
assert is_ours(rows=3) and set(binaries._binaries) <= ahead
"""
    program(code, TRITONGEMM_TUNING="auto")


@pytest.mark.parametrize(
    ("operands", "tuned", "unseen"),
    [
        ("b = randn(4099, 1024, dtype=a.dtype).T", 37, 48),  # Rows in eights, or not.
        ("a, b = randn(256, 1024), randn(1024, 16)", 130, 256),  # Short enough to prefetch, or not.
    ],
)
def test_after_wait_the_folder_has_binaries_for_a_whole_bucket(program, operands, tuned, unseen):
    first = f"""
{operands}
if not ON_GPU:  # The stand-in's times are all equal, and this kernel has the most variants.
    choosing.cost.short_list = lambda x: [c for c in choosing.cost.ranked(x) if c.splits == 1
                                          and c.kernel == "general"][:1]
assert is_ours({tuned})
tg.wait()
"""
    program(first, TRITONGEMM_TUNING="auto")
    second = f"""
{operands}
compiler.compile = workers.submit = timing.measure = None
assert is_ours({unseen})
"""
    program(second, TRITONGEMM_TUNING="auto")


def test_options_that_promise_our_bits_wait(program):
    program("""
for rows, options in (8, {"strict": True}), (30, {"batch_invariant": True}):
    with tg.options(**options):
        assert is_ours(rows)
torch.use_deterministic_algorithms(True)
assert is_ours(60)
assert "torch" not in [row.ran_by for row in tg.stats()]
""")


@pytest.mark.gpu
def test_a_capture_waits(program):
    program("""
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), tg.override():
    result = a @ b
assert launches
graph.replay()
assert_right(result, a, b)
""")


def test_killed_workers_cost_one_warning_and_no_result(program):
    done = program("""
workers.start(), time.sleep(0.2), os.kill(group(), signal.SIGSTOP)  # Before it can finish a job.
assert not is_ours() and not is_ours(rows=5)
os.killpg(group(), signal.SIGKILL)
pool_thread().join()
assert not any(is_ours(rows) for rows in (200, 5, 200, 5))
tg.wait()
assert is_ours() and is_ours(rows=5)
""")
    assert done.stderr.count("only speed") == 1


def test_a_copied_folder_gives_a_warm_start_even_if_it_cannot_be_written(program, tmp_path):
    program("assert is_ours()", TRITONGEMM_TUNING="auto")
    copy = shutil.copytree(folder.path(), tmp_path / "copy")
    code = """
compiler.compile = workers.submit = timing.measure = tempfile.mkdtemp = None
assert all(is_ours(rows) for rows in (200, 131, 256))
"""
    for tuning in "auto", "background":
        program(code, TRITONGEMM_TUNING=tuning, TRITONGEMM_CACHE_DIR=str(copy))
    for file in (copy / "binaries").iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    program("assert is_ours()", TRITONGEMM_TUNING="auto", TRITONGEMM_CACHE_DIR=str(copy))


def test_a_folder_that_cannot_be_made(program):
    folder.path().write_text("a file in the way")
    done = program("until_ours(); tg.wait(); assert is_ours()")
    assert done.stderr.count("cannot save") == 1


def test_without_a_compiler_python_runs_and_says_why():
    done = python("-m", "tritongemm", CXX="no-such-compiler", TRITON_INTERPRET=None)
    assert "Runner: Python, because there is no C++ compiler named no-such" in done.stdout


def test_stats(monkeypatch, cold):
    monkeypatch.setattr(statistics, "_rows", {})
    assert str(tritongemm.stats()) == "No product has run."
    x = randn(8, 8, dtype=torch.float64)
    with tritongemm.options(strict=False):
        assert_right(tritongemm.mm(x, x), x, x)
        tritongemm.mm(x.cdouble(), x.cdouble())
        with tritongemm.options(tuning="background"):
            assert torch.equal(tritongemm.mm(x, x), x @ x)
    ours, refused, kept = tritongemm.stats()
    assert (ours.problem, ours.ran_by) == ("8×8×8 NN float64", str(tritongemm.plan(x, x).config))
    assert (refused.ran_by, refused.why) == ("torch", "no kernel for torch.complex128")
    assert (kept.ran_by, kept.why) == ("torch", "cuBLAS is faster in float64")
    assert "ran by" in str(tritongemm.stats()).splitlines()[0]
