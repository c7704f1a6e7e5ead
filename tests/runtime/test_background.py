"""`tuning="background"`, the workers, `wait()`, `stats()` and the cache folder.

Each test is a program of its own. Without a GPU its launches go to the stand-in driver.
"""

import shutil

import pytest
import torch

import tritongemm
from tests.reference import ON_GPU, ROOT, assert_right, python, randn
from tritongemm.runtime import statistics
from tritongemm.tuning import folder

PREAMBLE = """
import os, signal, sys, tempfile, time, torch, tritongemm as tg
from unittest.mock import patch
from tests.reference import DEVICE, ON_GPU, assert_right, randn
from tests.runtime import stand_in
from tests.spying import record_launches
from tritongemm.compat import compiler
from tritongemm.models.override import aten
from tritongemm.runtime import ahead, choosing
from tritongemm.runtime.compiling import binaries, workers
from tritongemm.runtime.launching import native
from tritongemm.tuning import folder, ranking, store, timing
from tritongemm.tuning.cost import estimates

print("main", flush=True)
if not ON_GPU:
    stand_in.install(tempfile.mkdtemp(dir=os.path.dirname(__file__)), lambda *_: None)
    timing.measure = lambda problem, programs: timing.Measurement(dict.fromkeys(programs, 1e-5))
timing.MAX_OUTLIERS = 1  # Other tests share the GPU.
compile_for_family, ahead.compile_for_family = ahead.compile_for_family, lambda *_: None
ranking.is_well_modelled = lambda _: False
native._failure, launches = "it is not under test", record_launches()
estimates.SHORT_LIST = 2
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
ON_HOPPER = not ON_GPU or torch.cuda.get_device_capability() == (9, 0)  # As the stand-in is.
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
deadline = time.monotonic() + 300
while not list(folder.path().glob("binaries/[!.]*")):  # Saved, though it is not called again.
    assert time.monotonic() < deadline
    time.sleep(0.1)
until_ours()
assert not store.files() and "not yet timed" in tg.stats()[-1].why
assert tg.stats()[-1].compile_seconds > 0
compiler.compile = compile
assert not is_ours(rows=5)
tg.wait()
assert is_ours(rows=5) and len(store.files()) == 2
assert tg.stats()[-1].why.startswith("the fastest")
assert "from the tuning store" in repr(tg.plan(a[:200], b[:, :1024].view(1, 1024, 1024)))
assert "while our kernel" in str(tg.stats())
""")


def test_a_length_starts_on_a_tile_with_the_same_bits_and_moves_to_its_own(program):
    code = """
from tritongemm.spec.config import Config
ranking.is_well_modelled, ahead.compile_for_bucket = lambda _: True, lambda _: None
first, own = (Config("persistent", 64, width, 128, 4, 4) for width in (32, 128))
ranking.best_first = lambda problem, _: iter([first if problem.m == 200 else own])
estimates.HOPELESS, timing.measure = 100, None
assert is_ours()
compiler.compile, held = None, workers.Job(None, None)
workers.submit = lambda *job, key, save: held.add_done_callback(lambda x: save(x.result())) or held
early = tg.mm(a[:150], b)
assert is_ours(150) and [row.ran_by for row in tg.stats()] == [str(first)]
problem = tg.runtime.cache.executables()[-1].problem
(wanted,) = choosing.loading.specialisations(problem, own).values()
held.set_result(compile(wanted))
late = tg.mm(a[:150], b)
assert [row.ran_by for row in tg.stats()] == [str(first), str(own)]
assert not ON_GPU or torch.equal(early, late)
"""
    program("compile = compiler.compile" + code, TRITONGEMM_TUNING="auto")


@pytest.mark.skipif(not ON_HOPPER, reason="the slow kernel is Hopper's")
def test_a_quicker_kernel_is_compiled_to_stand_in_for_a_slow_one(program):
    code = """
from tritongemm.spec.config import Config
ranking.is_well_modelled, ahead.compile_for_bucket = lambda _: True, lambda _: None
slow, quick = Config("specialised", 128, 128, 64, 6, 4), Config("persistent", 128, 128, 64, 3, 4)
other_bits = Config("general", 64, 32, 128, 4, 4, splits=4)
ranking.best_first = lambda *_: iter([slow, other_bits, quick])
estimates.HOPELESS, timing.measure = 100, None
early = tg.mm(a, b)
assert [row.ran_by for row in tg.stats()] == [str(quick)]
compiler.compile_in_triton = None  # The slow one is a worker's.
workers.finish()
late = tg.mm(a, b)
assert [row.ran_by for row in tg.stats()] == [str(quick), str(slow)]
assert not ON_GPU or torch.equal(early, late)
"""
    program(code, TRITONGEMM_TUNING="auto")


def test_workers_guess_and_compile_a_layers_gradients(program):
    code = """
ranking.needs_timing, ahead.compile_for_bucket = lambda *_: False, lambda _: None
result = tg.linear(a.requires_grad_(), b.requires_grad_())
workers.finish()
compiler.compile_in_triton = workers.submit = ranking.screening._make = None
result.backward(torch.ones_like(result))
assert len(tg.runtime.cache.executables()) == 3
"""
    program(code, TRITONGEMM_TUNING="auto")


def test_workers_guess_a_buckets_other_sizes_and_from_a_second_bucket_other_layers(program):
    code = """
from tritongemm.runtime import cache, loading
from tritongemm.tuning import evidence, guesses
asked = set()
first, second = (cache.find(calls.dense(a[:37], x)).problem for x in (b, b[:, :512]))
binaries.start_compiling = lambda wanted: asked.update(wanted) or []

def keys(guessed):
    return {x for y, configs in guessed for z in configs for x in loading.specialisations(y, z)}

ahead.compile_for_bucket(first)
compile_for_family(first, [])
workers.finish()
assert asked == keys(guesses.other_sizes(first, evidence.of(first))) != set()
asked.clear()
compile_for_family(second, [])
workers.finish()
assert asked >= keys(guesses.other_layers(first)) != set()
"""
    program("from tests import calls" + code, TRITONGEMM_TUNING="auto")


def test_a_model_on_a_gpu_starts_the_runners_build(program):
    program("""
native._failure, started = None, []
workers.submit = lambda function: started.append(function)
with patch("torch.cuda.is_initialized", lambda: False):
    tg.override().undo()
assert not started
with patch("torch.cuda.is_initialized", lambda: True):
    tg.override().undo()
    assert started == [native.building.build]
    native._build_if_missing.cache_clear()
    tg.accelerate(torch.nn.Identity())
    assert len(started) == 2
""")


def test_torch_stops_standing_in_when_it_turns_to_tf32(program):
    program("""
aten.BACKENDS = (DEVICE.upper(),)
workers.submit = lambda *job, **_: workers.Future()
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
aten.BACKENDS = (DEVICE.upper(),)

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
    program("assert is_ours(); tg.wait()", TRITONGEMM_TUNING="auto")
    copy = shutil.copytree(folder.path(), tmp_path / "copy")
    code = """
compiler.compile = workers.submit = timing.measure = tempfile.mkdtemp = None
assert all(is_ours(rows) for rows in (200, 129, 256))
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


def test_the_fused_steps_of_the_loss_are_compiled_together(program):
    program("""
target = torch.randint(1024, (200,), device=DEVICE)
tg.linear_cross_entropy(a, b, target)
assert "normalise" not in launches
# What the rehearsal left out has not run, so stats() has only the product that torch ran instead.
assert [row.problem for row in tg.stats() if row.ran_by == "torch"] == ["200×1024×1024 NT bfloat16"]
tg.wait()
tg.linear_cross_entropy(a, b, target)
assert "normalise" in launches
""")


def test_a_cold_loss_starts_on_every_step_before_it_waits_for_one(program):
    code = """
ahead.compile_for_bucket = ahead.compile_for_gradients = lambda _: None
compile_all, unstarted = binaries.compile_all, []

def watched(wanted):
    unstarted.extend(x for x in wanted if not (binaries.find(x) or workers.find(x)))
    workers.finish()
    compile_all(wanted)

binaries.compile_all, choosing._would_take_long = watched, lambda *_: False
target = torch.randint(1024, (200,), device=DEVICE)

def step():
    launches.clear()
    loss = tg.linear_cross_entropy(a.requires_grad_(), b.requires_grad_(), target)
    return loss, *torch.autograd.grad(loss, (a, b))

cold = step()
assert not unstarted and len(binaries._binaries) >= 5
assert launches.count("normalise") == 1  # The rehearsal left it out, so the steps ran again.
warm = step()
assert launches.count("normalise") == 1
assert not ON_GPU or all(map(torch.equal, cold, warm))
"""
    program(code, TRITONGEMM_TUNING="auto")
