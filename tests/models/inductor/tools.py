"""Compiling with the backend, and seeing what it did."""

import contextlib
from functools import partial

import torch
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import tritongemm
from tritongemm.models.inductor.backend import backend
from tritongemm.runtime.statistics import FAILED

__all__ = ["FAILED"]

if "tritongemm" not in torch.compiler.list_backends():  # The package has not been installed.
    torch._dynamo.register_backend(backend, name="tritongemm")


def compiled(function, **kwargs):
    return torch.compile(function, backend="tritongemm", **{"fullgraph": True, **kwargs})


def forget():
    torch.compiler.reset()
    counters.clear()


def notes(ran_by=("fused", "Inductor")):
    return [row for row in tritongemm.stats() if row.ran_by in ran_by]


def fused():
    """What was fused, as one text."""
    return "; ".join(row.why for row in notes(["fused"]))


def left():
    return "; ".join(row.why for row in notes(["Inductor"]))


@contextlib.contextmanager
def without_code_generation(monkeypatch):
    def run_the_pass(module, inputs, **_):
        view_to_reshape(module)
        config.post_grad_custom_post_pass(module.graph)
        module.graph.lint()
        module.recompile()
        return make_boxed_func(module)

    whole = compile_fx.compile_fx
    monkeypatch.setattr(compile_fx, "compile_fx", partial(_with_inner, whole, run_the_pass))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def _with_inner(whole, default, module, inputs, inner_compile=None, **kwargs):
    return whole(module, inputs, inner_compile=inner_compile or default, **kwargs)


def with_gradients(function, *args):
    """The results, and the gradients of a fixed mix of them for each argument that wants one."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
    results = tree_leaves(function(*args))
    wanted = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    tracked = [x for x in results if x.requires_grad]
    if not tracked:
        return results
    changes = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x) for x in tracked]
    gradients = torch.autograd.grad(tracked, wanted, changes, materialize_grads=True)
    return [*(x.detach() for x in results), *gradients]


def in_float64(args):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)


def error(x, exact):
    return ((x.double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def assert_like_eager(function, *args, ours=None):
    """The results and gradients are laid out as eager torch's, and are about as near the truth."""
    results = with_gradients(ours or compiled(function), *args)
    eager, exact = with_gradients(function, *args), with_gradients(function, *in_float64(args))
    for x, theirs, truth in zip(results, eager, exact, strict=True):
        assert (x.shape, x.dtype) == (theirs.shape, theirs.dtype)
        if x.is_floating_point():
            floats = [y.dtype for y in (x, *tree_leaves(args)) if torch.is_tensor(y)]
            unit = max(torch.finfo(y).eps for y in floats if y.is_floating_point)
            assert error(x, truth) <= 2 * error(theirs, truth) + 2 * unit
        else:
            assert_close(x, theirs)
