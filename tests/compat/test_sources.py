"""A binary's key follows all that the binary depends on, wherever that lives."""

import shutil

import pytest

from tests.reference import ROOT, python

KEY = """
import sys
sys.path.insert(0, sys.argv[1])
from tests import calls
from tests.kernels.compile_for import cost, specialisations
x = calls.meta(4096, 4096)
case = calls.described(90, calls.fused(x, x.T, x[0], "gelu"))
print(specialisations(case, cost.ranked(case)[0])[0].key())
"""
EDITS = {
    "the kernel": ("kernels/persistent.py", "tile.steps > 0", "tile.steps >= 1", True),
    "a helper": ("kernels/device/tiles.py", "offset // height", "offset // (height)", True),
    "a constant": ("kernels/device/tiles.py", "tl.constexpr(8)", "tl.constexpr(4)", True),
    "a constant's source": ("spec/sizes.py", "LINE_BYTES = 128", "LINE_BYTES = 64", True),
    "an operator": ("formulas/operators.py", '"{0} + {1}"', '"{1} + {0}"', True),
    "an activation": ("kernels/device/elementwise.py", "1.59565839", "1.5956", True),
    "another kernel": ("kernels/general.py", "total + acc", "acc + total", False),
}


@pytest.fixture(scope="module")
def unedited():
    return python("-c", KEY, ROOT, TRITON_INTERPRET=None).stdout


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_changes_the_key_if_it_matters(edit, unedited, tmp_path):
    name, old, new, matters = edit
    file = shutil.copytree(ROOT / "tritongemm", tmp_path / "tritongemm") / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    assert (python("-c", KEY, tmp_path, TRITON_INTERPRET=None).stdout != unedited) == matters
