"""The backend as a whole, with Inductor's own code generation, options and cache."""

import json
import tomllib
from importlib.metadata import EntryPoint

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.testing import assert_close

import tritongemm
from tests.models.inductor import tools
from tests.models.inductor.test_fusions import MLP, gated, tensors
from tests.models.inductor.tools import assert_like_eager, compiled, fused
from tests.reference import DEVICE, ON_GPU, ROOT, python
from tritongemm.compat import inductor
from tritongemm.models.inductor.backend import backend


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    path = project["entry-points"]["torch_dynamo_backends"]["tritongemm"]
    assert EntryPoint("", path, "").load() is backend


def test_training_at_any_length(launches):
    def block(x, gate, up, down, factors):
        return gated(x, gate, up, down) * factors

    ours = compiled(block, dynamic=True)
    for batch, length in (2, 20), (3, 7):
        args = tensors((batch, length, 32), *MLP[1:], (batch, 1, 32), grad=True)
        assert_like_eager(block, *args, ours=ours)
    assert counters["stats"]["unique_graphs"] == 1
    assert len(launches) == 2 * 8
    assert "the next product" in fused()


@pytest.mark.parametrize("is_an_option", [False, True])
def test_a_users_pass_runs_first_and_is_never_skipped(is_an_option):
    seen = []

    def count_products(graph):
        seen.append(sum(node.target is torch.ops.aten.mm.default for node in graph.nodes))

    setting = {"post_grad_custom_post_pass": count_products}
    for _ in range(2):
        tools.forget()
        with config.patch({} if is_an_option else setting):
            compiled(gated, options=setting if is_an_option else None)(*tensors(*MLP))
    assert seen == [3, 3]
    assert fused()


def test_a_backward_under_autocast_keeps_the_dtypes_of_its_graph():
    x, weight = tensors((16, 16), (16, 16), dtype=torch.float32, grad=True)
    result = compiled(torch.mm)(x, weight).sum()
    with torch.autocast(DEVICE, torch.bfloat16):
        result.backward()
    assert_close(x.grad, weight.sum(1).expand(16, 16))


def test_other_compiled_functions_are_untouched(launches):
    compiled(gated)(*tensors(*MLP))
    launches.clear()
    torch.compile(torch.mm)(*tensors((8, 8), (8, 8)))
    assert not launches
    assert not config.post_grad_custom_post_pass
    assert config.shape_padding


def test_inductor_checks_the_mode_and_the_options():
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        compiled(gated, options={"no_such": 1})(*tensors(*MLP))
    with pytest.raises(Exception, match="Unrecognized mode"):
        compiled(gated, mode="no-such")(*tensors(*MLP))


@pytest.mark.skipif(ON_GPU, reason="the wrapper for CUDA takes minutes to compile")
def test_the_cpp_wrapper_keeps_its_products():
    ours = compiled(lambda x, w: (x @ w.T).relu(), options={"cpp_wrapper": True})
    x, weight = tensors((20, 32), (48, 32))
    with tritongemm.options(strict=False):
        assert_close(ours(x, weight), (x @ weight.T).relu())
    assert "cpp_wrapper" in tools.left()


def test_the_cache_is_keyed_by_our_source_and_options(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))

    def is_hit():
        tools.forget()
        compiled(gated)(*tensors(*MLP))
        assert "the next product" in fused()  # The notes come back with the graph.
        return bool(counters["inductor"]["fxgraph_cache_hit"])

    assert [is_hit(), is_hit()] == [False, True]
    with tritongemm.options(batch_invariant=True):
        assert not is_hit()
    monkeypatch.setattr(inductor, "SOURCE_DIGEST", "another")
    assert not is_hit()


def test_a_graph_with_the_fused_loss_is_cached_for_the_next_process(tmp_path):
    code = """
import json, torch, torch.nn.functional as F
from tests.models.inductor.tools import compiled, counters, fused
from tests.reference import randn
from tritongemm.loss import chunks

chunks.SMALL_BYTES = 0
x, w = randn(256, 16), randn(40, 16)
loss = compiled(lambda x, w, y: F.cross_entropy(F.linear(x, w), y, reduction="none"))
loss(x, w, x[:, 0].long().abs())
print(json.dumps([fused(), counters["aot_autograd"]["autograd_cache_hit"]]))
"""
    runs = [python("-c", code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [json.loads(x.stdout.splitlines()[-1]) for x in runs] == [
        ["with its head", x] for x in (0, 1)
    ]


def test_a_quantised_model_moves_after_it_was_compiled():
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()).to(DEVICE).bfloat16()
    tritongemm.accelerate(model, weights="int4")
    (x,), ours = tensors((2, 128)), compiled(model)
    with torch.no_grad():
        before = ours(x)
        model.half()
        assert_close(ours(x.half()).bfloat16(), before, atol=0.02, rtol=0)


@pytest.mark.gpu
def test_cuda_graphs():
    ours = compiled(gated, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_like_eager(gated, *tensors(*MLP, grad=True), ours=ours)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_memory_and_error_are_no_greater_than_inductors(grad):
    x, *weights = tensors((3, 1100, 512), (2048, 512), (2048, 512), (512, 2048))
    args = [t.requires_grad_(grad) for t in (x, *(w / 8 for w in weights))]
    exact = tools.with_gradients(gated, *tools.in_float64(args))

    def measure(function):
        errors = list(map(tools.error, tools.with_gradients(function, *args), exact))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        tools.with_gradients(function, *args)
        return [torch.cuda.max_memory_allocated() - before, *errors]

    with tritongemm.options(strict=False):
        ours, theirs = measure(compiled(gated)), measure(torch.compile(gated))
    assert fused()
    assert all(x <= 1.05 * y for x, y in zip(ours, theirs, strict=True)), (ours, theirs)
