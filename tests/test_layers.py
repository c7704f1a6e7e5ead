"""The package's folders are layers."""

import ast
import importlib
import re

import pytest
import torch

from tests.reference import ROOT
from tritongemm.kernels import KERNELS

LAYERS = (
    "old_paths compat spec formulas kernels weights rewrites tuning runtime dispatch quantized "
    "loss mixture ops nn models wiring __main__"
)
PACKAGE = ROOT / "tritongemm"
# Paths that are private whatever names we define. torch promises nothing for these parts of fx.
PRIVATE_PATH = re.compile(
    r"^(?!torch\.ops\.)(torch|triton|tl|transformers)\.(\w+\.)*_[^_]|\bfx\.(experimental|proxy)\b"
)
OF_PYTHON = "_asdict", "_field_defaults", "_fields", "_getframe", "_make", "_replace"


def sources():
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "old_paths.py"}:
        layer = file.relative_to(PACKAGE).with_suffix("").parts[0]
        yield file, layer, ast.parse(file.read_text(encoding="utf-8"))


def imported(tree):
    """Dotted names, from any scope. A string counts if it names one of our modules."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                assert not node.level, "a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            case ast.Constant(str(text)) if re.fullmatch(r"tritongemm\.\w[\w.]*", text):
                yield text


def layers_used(tree):
    """The package itself, which imports them all, is the top one."""
    paths = [name.split(".") for name in imported(tree)]
    return {path[1] if path[1:] else "__main__" for path in paths if path[0] == "tritongemm"}


@pytest.mark.parametrize(
    "code",
    [
        "from tritongemm import ops",
        "from tritongemm.ops.dense import mm",
        "import tritongemm.ops.dense as dense",
        "def later():\n    import tritongemm.ops",
        "importlib.import_module('tritongemm.ops.dense')",
    ],
)
def test_what_counts_as_an_import(code):
    assert layers_used(ast.parse(code)) == {"ops"}


def test_imports_point_downward():
    level = LAYERS.split().index
    for file, layer, tree in sources():
        for used in layers_used(tree):
            assert level(used) <= level(layer), f"{file} imports {used}"


def defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_names(tree, ours=()):
    """Those of other packages: in an import, after any dot, or in a string, as for `getattr`."""
    names = [name for name in imported(tree) if not name.startswith("tritongemm")]
    in_f_strings = {x for f in ast.walk(tree) if isinstance(f, ast.JoinedStr) for x in f.values}
    for node in set(ast.walk(tree)) - in_f_strings:
        match node:
            case ast.Attribute():
                path = ast.unparse(node)
                names.append(path if PRIVATE_PATH.search(path) else node.attr)
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+", text):
                names.append(text)
    parts = {part for name in names for part in name.split(".") if re.match("_[a-zA-Z]", part)}
    # An operator's name, as in `torch.ops.aten._grouped_mm`, does not count.
    private = {x for x in parts - {*ours, *OF_PYTHON} if not hasattr(torch.ops.aten, x)}
    return private | set(filter(PRIVATE_PATH.search, names))


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.is_grad_enabled()",
        "from triton._C import libtriton",
        "from transformers.utils import _LazyModule",
        "experts._apply_gate(x)",
        "getattr(experts, '_apply_gate')",
        "model._keys_to_ignore_on_load_unexpected = None",
        "from torch.fx.experimental.symbolic_shapes import guard_scalar",
        "torch.fx.proxy.GraphAppendingTracer",
    ],
)
def test_what_counts_as_a_private_name(code):
    tree = ast.parse(code)
    assert private_names(tree, ours=set(defined(tree)))


def test_only_compat_uses_private_names_of_other_packages():
    outside = {file: tree for file, layer, tree in sources() if layer != "compat"}
    ours = {name for tree in outside.values() for name in defined(tree)}
    assert not {file: x for file, tree in outside.items() if (x := private_names(tree, ours))}


def test_only_compat_overrides_private_methods_of_other_packages():
    pytest.importorskip("transformers")
    for file, layer, tree in sources():
        subclasses = [x for x in tree.body if isinstance(x, ast.ClassDef) and x.bases]
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in subclasses if layer != "compat" else ():
            bases = getattr(importlib.import_module(name), node.name).__mro__
            theirs = [x for x in bases if not x.__module__.startswith("tritongemm")]
            own = {x.name for x in node.body if isinstance(x, ast.FunctionDef)}
            overridden = own & {method for base in theirs for method in vars(base)}
            assert not [x for x in overridden if re.match("_[a-z]", x)], file


def test_only_a_kernel_knows_its_name():
    for file, _, tree in sources():
        words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert words & set(KERNELS) <= {file.stem, file.parent.name}, file
