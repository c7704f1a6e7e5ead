"""The names, signatures and values that the docs show are those of the code."""

import inspect
import math
import pkgutil
import re

import pytest
import torch

import cuda_reference
import tritongemm
from tests.reference import ON_GPU, ROOT, assert_right, ones, python, randn
from tritongemm.runtime import settings

# A reference block starts a line with a call of ours. Prose and tables put one between backticks.
IN_A_BLOCK = re.compile(r"^(?!torch\.)([\w.]+)\(([^()]*)\)$", re.M)
IN_PROSE = re.compile(r"`(plan|override|wait|stats|\w*gemm)\(([^()`]*)\)`")


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def documented_signatures():
    """Each as a function's full name and its parameters."""
    for title in "api", "accelerate", "loss", "quantized":
        for block in re.findall(r"```text\n(.*?)```", page(title), re.S):
            for name, listed in IN_A_BLOCK.findall(block):
                yield f"tritongemm.{name}", " ".join(listed.split())
    for package, name in ("tritongemm", "api"), ("cuda_reference", "cuda-ladder"):
        # The first mention is the one that defines it.
        first = dict(reversed(IN_PROSE.findall(page(name))))
        yield from ((f"{package}.{name}", x) for name, x in first.items())


def parameters(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def assert_takes(function, documented):
    assert parameters(function) == parameters(eval(f"lambda {documented}: 0", {"torch": torch}))


@pytest.mark.parametrize(("name", "documented"), list(documented_signatures()))
def test_signature(name, documented):
    assert_takes(pkgutil.resolve_name(name), documented)


def test_the_docs_show_every_public_name():
    shown = {".".join(name.split(".")[:2]) for name, _ in documented_signatures()}
    public = {f"{x.__name__}.{name}" for x in (tritongemm, cuda_reference) for name in x.__all__}
    assert shown <= public
    others = {name.split(".")[1] for name in public - shown}
    assert others == {"epilogue", "options", "KERNELS", "HOPPER_KERNELS"}  # They are tested below.


def test_members_of_what_the_functions_return():
    plan = tritongemm.plan(ones(4, 4), ones(4, 4))
    assert_takes(plan, "a, b, out=None")
    assert_takes(plan.autotune, "")
    assert plan.config in plan.candidates
    with tritongemm.override() as handle:
        assert_takes(handle.undo, "")
    assert_takes(tritongemm.accelerate(torch.nn.Linear(2, 2)).undo, "")
    fused = tritongemm.epilogue(lambda product, factor: product * factor)
    assert (fused(ones(4, 4), ones(4, 4), factor=2) == 8).all()
    assert isinstance(tritongemm.stats(), list)
    assert {"problem", "ran_by", "why", "compile_seconds"} <= set(dir(tritongemm.stats()[-1]))


def test_the_layer_is_torchs():
    layer = tritongemm.nn.Linear(2, 2, activation="relu")
    assert isinstance(layer, torch.nn.Linear)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_formats_and_their_usual_groups():
    rows = re.findall(r'^\| `"(\w+)"` \|[^|]*\| (\d+|A row)', page("quantized"), re.M)
    assert len(rows) == 6
    for format, group in rows:
        w = tritongemm.quantize(ones(8, 256), format)
        assert type(w) is tritongemm.QuantizedWeight
        size = 256 if group == "A row" else int(group)
        assert (w.format, w.group_size, w.activations) == (format, size, None)
        assert w.nbytes < w.dequantize().nbytes
        assert_takes(w.dequantize, "dtype=None")


@pytest.mark.parametrize("function", [tritongemm.options, tritongemm.override])
def test_values_of_the_options(function):
    documented = {
        "tuning": ["auto", "off", "background"],
        "precision": ["ieee", "bf16x6", "fp16x3", "tf32"],
        "batch_invariant": [False, True],
        "strict": [False, True],
    }
    for name, values in documented.items():
        for value in values:
            with function(**{name: value}):
                assert getattr(settings.current, name) == value


RUN_THE_PACKAGE = """
import runpy
from tritongemm.runtime.settings import current

assert (current.tuning, current.precision) == ("background", "tf32")
assert current.strict and current.batch_invariant
runpy.run_module("tritongemm", run_name="__main__")
"""


def test_variables_and_command_line():
    variables = {"TUNING": "background", "PRECISION": "tf32", "STRICT": "1", "BATCH_INVARIANT": "1"}
    done = python("-c", RUN_THE_PACKAGE, **{f"TRITONGEMM_{x}": y for x, y in variables.items()})
    assert f"tritongemm {tritongemm.__version__}" in done.stdout
    assert "Tuning store" in done.stdout


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("general", torch.float32), ("split_float32", torch.float32), ("persistent", torch.bfloat16)],
)
def test_plan_shows_and_takes_each_kernel_name(kernel, dtype):
    if kernel == "persistent" and ON_GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    a, b = randn(128, 64, dtype=dtype), randn(64, 128, dtype=dtype)
    config = next(c for c in tritongemm.plan(a, b).candidates if c.kernel == kernel)
    plan = tritongemm.plan(a, b, config=config)
    assert plan.config == config
    assert f"{kernel} {config.block_m}×{config.block_n}×{config.block_k}" in repr(plan)
    assert_right(plan(a, b), a, b)


def test_the_ladder_has_the_order_of_its_page():
    """Programs slice it."""
    rungs = "naive shared unrolled register_tiled vectorized double_buffered tensor_core"
    assert list(cuda_reference.KERNELS) == rungs.split()
    assert cuda_reference.HOPPER_KERNELS == ("wgmma", "warp_specialized", "persistent", "clustered")


def test_the_sweep_takes_the_commands_that_the_docs_show(capsys, monkeypatch):
    from perf import sweep

    monkeypatch.setattr(sweep, "MAX_INTERPRETED", math.inf)  # The docs' shapes are for a GPU.
    text = "".join(
        file.read_text("utf-8") for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    commands = set(re.findall(r"python -m perf\.sweep([^`|#\n]*)", text))
    assert len(commands) > 5
    for flags in commands - {" --suite NAME"}:
        assert sweep.main([*flags.split(), "--list"]) == 0
    listed = capsys.readouterr().out.splitlines()
    defaults = {line.split()[0] for line in listed if "(default)" in line}
    assert defaults == {"square", "train", "decode", "prefill", "host"}
