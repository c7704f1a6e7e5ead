"""A binary's key follows all that the binary depends on, wherever that lives."""

import shutil

from tests.reference import ROOT, python

# Prints the key of one binary in each copy of the package. The forks share one import of torch.
KEYS = """
import multiprocessing, sys
import torch, triton

def print_key(folder):
    sys.path.insert(0, folder)
    from tests import calls
    from tests.kernels.compile_for import estimates, specialisations
    x = calls.meta(4096, 4096)
    case = calls.described(90, calls.fused(x, x.T, x[0], "gelu"))
    config = next(x for x in estimates.ranked(case) if x.kernel == "persistent")
    print(specialisations(case, config)[0].key())

for folder in sys.argv[1:]:
    child = multiprocessing.get_context("fork").Process(target=print_key, args=[folder])
    child.start()
    child.join()
    assert child.exitcode == 0
"""
EDITS = {
    "the kernel": ("kernels/persistent.py", "tile.steps > 0", "tile.steps >= 1"),
    "a helper": ("kernels/device/tiles.py", "offset // height", "offset // (height)"),
    "a constant": ("kernels/device/tiles.py", "tl.constexpr(8)", "tl.constexpr(4)"),
    "a constant's source": ("spec/sizes.py", "LINE_BYTES = 128", "LINE_BYTES = 64"),
    "an operator": ("formulas/operators.py", "normal_cdf({0}, ROUGH)", "normal_cdf({0}, False)"),
    "an activation": ("kernels/device/elementwise.py", "1.59565839", "1.5956"),
    "another kernel": ("kernels/general.py", "total + acc", "acc + total"),
}


def test_an_edit_changes_the_key_if_it_matters(tmp_path):
    for edit, (name, old, new) in EDITS.items():
        file = shutil.copytree(ROOT / "tritongemm", tmp_path / edit / "tritongemm") / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
    done = python("-c", KEYS, ROOT, *(tmp_path / edit for edit in EDITS), TRITON_INTERPRET=None)
    unedited, *keys = done.stdout.splitlines()
    ignored = [edit for edit, key in zip(EDITS, keys, strict=True) if key == unedited]
    assert ignored == ["another kernel"]
