"""Plans, options, and the cache on the call path."""

import contextlib
import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import SHARED_KB, plain
from tests.memory import with_peak
from tests.reference import DEVICE, assert_right, python, randn
from tritongemm import matmul
from tritongemm.compat import cuda
from tritongemm.rewrites import split_k
from tritongemm.runtime import cache, devices, executable
from tritongemm.runtime.choosing import Choice
from tritongemm.tuning.candidates import candidates

BF16 = torch.bfloat16


def pair(m=32, n=48, k=64):
    return randn(m, k, dtype=BF16), randn(k, n, dtype=BF16)


def split_plan(a, b):
    config = next(c for c in tritongemm.plan(a, b).candidates if c.splits > 1)
    return tritongemm.plan(a, b, config=config)


def test_plan_runs_other_operands_and_holds_none():
    a, b = pair()
    plan, reference = tritongemm.plan(a, b), weakref.ref(a)
    a, b = pair()
    gc.collect()
    assert reference() is None
    assert_right(plan(a, b), a, b)
    assert plan.config == plan.candidates[0]
    assert f"{plan.config}; the cost model's first choice" in repr(plan)


def test_plan_follows_a_change_of_alignment_unless_its_config_was_given():
    a, b = pair()
    shifted = randn(a.numel() + 1, dtype=BF16)[1:].view_as(a)
    plan = tritongemm.plan(a, b)
    assert_right(plan(shifted, b), shifted, b)
    repacking = next(c for c in tritongemm.plan(shifted, b).candidates if c.repack)
    with pytest.raises(ValueError, match="cannot run 32×48×64"):
        tritongemm.plan(shifted, b, config=repacking)(a, b)


def test_bad_plans():
    a, b = pair()
    plan = tritongemm.plan(a, b)
    with pytest.raises(RuntimeError, match=r"made for .*\(32, 64\).* called with .*\(8, 64\)"):
        plan(a[:8], b)
    with pytest.raises(RuntimeError, match="need no gradient"):
        plan(a.clone().requires_grad_(), b)
    with pytest.raises(ValueError, match="cannot run"):
        tritongemm.plan(a, b, config=dataclasses.replace(plan.config, block_m=48))
    with pytest.raises(TypeError, match="candidates, not 'general'"):
        tritongemm.plan(a, b, config="general")


def test_import_is_light_and_cpu_tensors_go_to_torch():
    code = """
import sys, torch, tritongemm
heavy = {"pandas", "matplotlib", "torch._dynamo", "torch.distributed.tensor", "cuda_reference"}
assert not heavy & set(sys.modules) and not torch.cuda.is_initialized()
a = torch.randn(4, 4).bfloat16()
with tritongemm.options(strict=False):
    assert torch.equal(tritongemm.matmul(a, a), a @ a)
    assert torch.equal(tritongemm.mm(a, a, torch.float32), a.float() @ a.float())
    assert torch.equal(tritongemm.linear(a, a, a[0]), torch.nn.functional.linear(a, a, a[0]))
    assert torch.equal(tritongemm.addmm(a, a, a, alpha=2), torch.addmm(a, a, a, alpha=2))
tritongemm.matmul(a, a)
"""
    done = python("-c", code, check=False, TRITON_INTERPRET=None)
    assert "no kernel for tensors on cpu" in done.stderr


def test_old_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETING", False)
    turing = dataclasses.replace(devices.INTERPRETER, name="T4", arch=75)
    monkeypatch.setattr(devices, "describe", lambda _: turing)
    assert "T4, an sm_75" in devices.why_unsupported(torch.device("cuda", 0))


def test_a_gpu_that_triton_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETING", False)
    future = dataclasses.replace(devices.INTERPRETER, name="Z1", arch=990)
    monkeypatch.setattr(devices, "describe", lambda _: future)
    assert "sm_990, which Triton" in devices.why_unsupported(torch.device("cuda", 0))


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64])
def test_every_gpu_has_a_config_and_a_bounded_workspace(arch, dtype):
    for shape in (4096, 1, 4096), (1, 1, 1), (2048, 2048, 2**20):
        case = plain(arch, *shape, dtype)
        splits = {config.splits for config in candidates(case)}
        assert 1 in splits
        assert split_k.workspace_bytes(case, max(splits)) <= 64e6


def test_cache_is_bounded(cold, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED", 5)
    for rows in range(20):
        matmul(randn(rows, 4), randn(4, 0))
    assert len(cache._cache) == 5


def test_cache_keeps_what_was_used_last(cold, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED", 5)
    favourite = calls.dense(randn(3, 3), randn(3, 0))
    first = cache.find(favourite)
    for rows in range(20):
        matmul(randn(rows, 4), randn(4, 0))
        assert cache.find(favourite) is first


def test_no_memory_for_a_workspace(monkeypatch, launches):
    a, b = pair(k=512)
    plan, out = split_plan(a, b), randn(32, 48, dtype=BF16)

    plan(a, b)
    launches.clear()

    def full(*_):
        raise torch.OutOfMemoryError

    found = cache.find(calls.dense(a, b)._replace(operation=plan._operation, config=plan.config))
    monkeypatch.setattr(found, "choice", found.choice._replace(program=full))
    plan(a, b, out=out)
    assert_right(out, a, b)
    assert len(launches) == 1


def test_a_gpu_that_is_not_current_is_selected_for_the_call(monkeypatch):
    """Against a described second GPU, which the launch records in place of running."""
    (a, b), current, seen = pair(), [0], []

    @contextlib.contextmanager
    def selected(device):
        current.append(device.index)
        yield
        current.pop()

    found = copy.copy(cache.find(calls.dense(a, b)))
    second = dataclasses.replace(found.problem.device, index=1)
    found.gpu = second
    found.choice = Choice(None, lambda *_: seen.append(current[-1]), "")
    monkeypatch.setattr(executable, "INTERPRETING", False)
    monkeypatch.setattr(devices, "selected", selected)
    monkeypatch.setattr(cuda, "current_stream", lambda i: 7 if i == current[-1] else None)
    found(calls.dense(a, b), None)
    assert (seen, current) == ([1], [0])


@pytest.mark.gpu
class TestCuda:
    def test_first_call_of_a_new_thread(self):
        a, b = pair(1024, 1024, 1024)
        plan, out = tritongemm.plan(a, b), torch.empty_like(a)
        plan(a, b)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(plan, a, b, out).result()
        assert_right(out, a, b)

    def test_first_call_ever_inside_a_capture(self, tmp_path):
        code = """
import torch, tritongemm
from tests.reference import assert_right, randn
from tritongemm.tuning import store
a, b = randn(64, 16384, dtype=torch.bfloat16), randn(16384, 64, dtype=torch.bfloat16)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = tritongemm.matmul(a, b)
assert not store.files()
assert "timed" in repr(tritongemm.plan(a, b))
for _ in range(2):
    tritongemm.matmul(a[:16].normal_(), b)
    graph.replay()
    assert_right(result, a, b)
"""
        python("-c", code, TRITONGEMM_TUNING="auto")

    def test_split_k_on_two_streams_and_in_two_graphs(self):
        pairs = [pair(64, 64, 65536) for _ in range(2)]
        plan = split_plan(*pairs[0])
        expected = [plan(*operands) for operands in pairs]
        graphs, captured, eager = [torch.cuda.CUDAGraph() for _ in pairs], [], []
        for graph, operands in zip(graphs, pairs, strict=True):
            with torch.cuda.graph(graph):
                captured.append([plan(*operands) for _ in range(20)])
        streams = [torch.cuda.Stream() for _ in pairs]
        torch.cuda.synchronize()
        for index in [0, 1] * 20:
            with torch.cuda.stream(streams[index]):
                graphs[index].replay()
                eager.append(plan(*pairs[index]))
        torch.cuda.synchronize()
        for index, right in enumerate(expected):
            assert all(torch.equal(x, right) for x in captured[index] + eager[index::2])

    @pytest.mark.parametrize("width", [512, 2048])
    def test_each_call_waits_for_the_one_before(self, width):
        """Dependent launch lets a kernel start, and prefetch, early. It must see fresh data."""
        x = randn(64, width, dtype=BF16)
        shift = torch.eye(width, dtype=BF16, device=DEVICE).roll(1, 1)
        kinds = {
            (c.kernel, c.swap, c.splits > 1): c for c in tritongemm.plan(x, shift).candidates[::-1]
        }
        for config in kinds.values():
            plan = tritongemm.plan(x, shift, config=config)
            graph, y = torch.cuda.CUDAGraph(), x
            with torch.cuda.graph(graph):
                for _ in range(200):
                    y = plan(y, shift)
            graph.replay()
            assert torch.equal(y, x.roll(200, 1))

    @pytest.mark.parametrize("shape", [(4096, 4096, 4096), (16, 4096, 4096), (256, 256, 32768)])
    def test_memory_of_a_warm_call(self, shape):
        a, b = pair(*shape)
        workspace = 64e6 if tritongemm.plan(a, b).config.splits > 1 else 0
        matmul(a, b)
        result, peak = with_peak(lambda: matmul(a, b))
        assert peak <= result.nbytes + workspace
        before = torch.cuda.memory_allocated()
        second = matmul(a, b)
        assert torch.cuda.memory_allocated() - before == second.nbytes
