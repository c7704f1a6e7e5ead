"""Files that earlier releases wrote still open, and give the values that they gave then.

`stored/` has a folder for each release, with the script that wrote it.
"""

import dataclasses
import pickle
import pickletools
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE, assert_right, python, randn

STORED = Path(__file__).parent / "stored"
RELEASES = ["0.1", "0.2"]
PROGRAMS = ["0.1/program.pt2", "0.2/dense.pt2", "0.2/int4.pt2", "0.2/packed.pt2"]
LAYERS = [f"{release}/{name}" for release in RELEASES for name in ("linear.pt", "traced.pt")]
# Exported programs hold these, so they never change.
SCHEMAS = {
    "gemm": (
        "(Tensor a, Tensor b, Tensor? bias, float alpha, float beta, ScalarType? out_dtype,"
        " str? precision, Tensor? offsets) -> Tensor"
    ),
    "fused": (
        "(Tensor a, Tensor b, Tensor? up, Tensor? bias, Tensor? residual, str? activation,"
        " str? precision, bool save) -> (Tensor, Tensor)"
    ),
    "scaled": (
        "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
        " str? precision) -> Tensor"
    ),
    "written": (
        "(Tensor a, Tensor b, Tensor[] inputs, float[] numbers, str formula, str[] dtypes,"
        " str? precision, bool save) -> Tensor[]"
    ),
    "quantized": (
        "(Tensor a, Tensor[] weights, Tensor? bias, Tensor? residual, Tensor? offsets, str format,"
        " int group_size, ScalarType scale_dtype, int columns, int band, float[]? table,"
        " bool transposed, bool quantizes_input, str? activation, bool save) -> Tensor[]"
    ),
    "cross_entropy": (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor target, int ignore_index,"
        " float label_smoothing, float? softcap, bool summed) -> Tensor"
    ),
    # A program that was exported with its backward pass holds these two.
    "cross_entropy_accumulate": (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor target, int ignore_index,"
        " float label_smoothing, float? softcap, bool[] wanted, Tensor? weights)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "cross_entropy_finish": (
        "(Tensor grad_input, Tensor grad_bias, Tensor grad_weight, Tensor last_values,"
        " Tensor last_input, Tensor factor) -> (Tensor, Tensor, Tensor)"
    ),
    "moe": (
        "(Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor top_k_index,"
        " Tensor top_k_weights, Tensor? gate_up_bias, Tensor? down_bias, bool is_transposed,"
        " str gate, float[] numbers, str? pairing) -> Tensor"
    ),
    # A program in which `moe` was decomposed holds these three.
    "moe_sort": "(Tensor chosen, int experts) -> Tensor[]",
    "moe_sum": "(Tensor values, Tensor places, Tensor? scores) -> Tensor[]",
    "moe_gate_gradients": (
        "(Tensor[] tensors, str gate, float[] numbers, str? pairing, bool[] wanted) -> Tensor[]"
    ),
}


def load(name):
    return torch.load(STORED / name, map_location=DEVICE, weights_only=False)


def assert_gives_what_it_gave(function, file):
    release, name = file.split("/")
    values = load(f"{release}/values.pt")
    if release != "0.1":
        inputs, expected = values["calls"][name]
    elif name == "program.pt2":
        inputs, expected = values["inputs"], values["program"]
    else:
        inputs, expected = values["inputs"][:1], values["linear"]
    results = function(*inputs)
    pairs = (
        zip(results, expected, strict=True) if type(expected) is tuple else [(results, expected)]
    )
    for result, value in pairs:
        # The values came from the interpreter, and a GPU sums in another order.
        tolerance = max(1e-4, torch.finfo(value.dtype).eps)
        assert_close(result, value, atol=tolerance, rtol=tolerance)
    return results


def test_exported_programs_of_every_operator(launches):
    for file in PROGRAMS:
        launches.clear()
        program = move_to_device_pass(torch.export.load(STORED / file), DEVICE)
        assert_gives_what_it_gave(program.module(), file)
        ours = [x.target for x in program.graph.nodes if str(x.target).startswith("tritongemm.")]
        assert len(launches) >= len(ours)
    for name, schema in SCHEMAS.items():
        op = getattr(torch.ops.tritongemm, name).default
        assert str(op._schema) == f"tritongemm::{name}{schema}"


@pytest.mark.parametrize("file", LAYERS)
def test_pickled_and_traced_layers(file, launches):
    module = load(file)
    assert_gives_what_it_gave(module, file).sum().backward()
    assert launches
    assert module.weight.grad is not None
    assert file.endswith("traced.pt") or type(module) is tritongemm.nn.Linear


@pytest.mark.parametrize("file", ["0.2/epilogue.pt", "0.2/int4.pt"])
def test_pickled_epilogue_and_quantised_model(file, launches):
    assert_gives_what_it_gave(load(file), file)
    assert launches


def test_pickled_accelerated_model_is_the_plain_one(launches):
    model = load("0.2/accelerated.pt")
    assert_gives_what_it_gave(model, "0.2/accelerated.pt")
    assert not launches
    tritongemm.accelerate(model)
    assert_gives_what_it_gave(model, "0.2/accelerated.pt")
    assert launches


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_functions(release):
    functions = pickle.loads((STORED / release / "functions.pickle").read_bytes())
    assert "matmul" in functions
    assert functions == {name: getattr(tritongemm, name) for name in functions}


@pytest.mark.parametrize("path", ["accelerate", "override", "pretrained.from_pretrained"])
def test_pickled_functions_whose_modules_became_packages(path):
    parts = path.split(".")
    stored = f"ctritongemm.models.{parts[0]}\n{parts[-1]}\n."
    assert pickle.loads(stored.encode()) is getattr(tritongemm, parts[-1])


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_config(release):
    config = pickle.loads((STORED / release / "config.pickle").read_bytes())
    assert dataclasses.asdict(config).items() >= load(f"{release}/values.pt")["config"].items()
    a, b = randn(32, 64), randn(64, 32)
    plan = tritongemm.plan(a, b, config=config)
    assert plan.config == config
    assert_right(plan(a, b), a, b)


def test_quantised_weights():
    saved = torch.load(STORED / "0.2/quantized.pt", map_location=DEVICE)
    for name, w in saved["weights"].items():
        assert w.dequantize(torch.float32).equal(saved["values"][name])
    assert saved["weights"]["fp8 activations"].activations == "fp8"
    assert isinstance(saved["weights"]["odd"], torch.nn.Parameter)


@pytest.mark.parametrize(
    "path", ["quantizer:QuantizationConfig", "quantizer:Quantizer", "experts:SeparateExperts"]
)
def test_classes_that_a_pickle_of_a_loaded_checkpoint_names(path):
    """No such file is stored, because it would also depend on the release of transformers."""
    pytest.importorskip("transformers")
    assert isinstance(pkgutil.resolve_name(f"tritongemm.models.{path}"), type)


OPEN_IN_A_NEW_PROCESS = """
import pathlib, pickle, sys, torch

stored = pathlib.Path(sys.argv[1])
# Only an old path in this pickle imports us, and that must register every operator.
pickle.loads((stored / "0.1/config.pickle").read_bytes())
assert set(sys.argv[2:]) <= set(torch.ops.tritongemm)
"""


def test_a_new_process_needs_no_import():
    python("-c", OPEN_IN_A_NEW_PROCESS, STORED, *SCHEMAS)


def test_new_pickles_hold_only_public_paths():
    public = [getattr(tritongemm, name) for name in tritongemm.__all__ if name != "nn"]
    layer = tritongemm.nn.Linear(2, 2, activation="relu")
    pickled = pickle.dumps([*public, layer, tritongemm.epilogue(torch.sigmoid)])
    words = {word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)}
    assert {word for word in words if "tritongemm" in word} == {"tritongemm", "tritongemm.nn"}
    assert pickle.loads(pickled)[: len(public)] == public
    assert b"from tritongemm import linear" in pickle.dumps(torch.fx.symbolic_trace(layer))
