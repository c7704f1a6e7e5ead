"""The package's folders are layers."""

import ast
import re

import pytest

from tests.reference import ROOT
from tritongemm.kernels import KERNELS

LAYERS = "old_paths compat spec formulas kernels weights rewrites tuning runtime dispatch quantized loss ops"
LAYERS += " nn models wiring __main__"
PACKAGE = ROOT / "tritongemm"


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


def test_only_compat_uses_private_names_of_torch_and_triton():
    """An operator's name, as in `torch.ops.aten._grouped_mm`, does not count."""
    private = re.compile(r"(?!torch\.ops\.)(torch|triton|tl)\.(\w+\.)*_[^_]")
    for file, layer, tree in sources():
        attributes = [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
        found = list(filter(private.match, [*attributes, *imported(tree)]))
        assert layer == "compat" or not found, f"{file} uses {found[0]}"


def test_only_a_kernel_knows_its_name():
    for file, _, tree in sources():
        words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert words & set(KERNELS) <= {file.stem}, file
