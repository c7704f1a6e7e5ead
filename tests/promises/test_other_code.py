"""What we do to the process around us, and to torch's caches."""

import json
import shutil
from pathlib import Path

from tests.reference import ROOT, python
from tritongemm.compat.compile_caches import SOURCE_DIGEST
from tritongemm.loss.autograd import accumulate, finish

HERE = Path(__file__).parent


def test_importing_changes_nothing_for_other_code():
    python(HERE / "import_in_a_new_process.py", PYTHONPATH=str(ROOT))


# They stand for a release that changes a derivative and a decomposition.
LATER_RELEASE = """
from tritongemm.dispatch import derivative as _derivative
from tritongemm.quantized import weight as _weight
import torch as _torch

_product = _weight.OPERATORS[_torch.ops.aten.mm.default]
_multiply = _derivative.Options.multiply
_derivative.Options.multiply = lambda options, *args: _multiply(options._replace(alpha=2), *args)
_weight.OPERATORS[_torch.ops.aten.mm.default] = lambda a, w: _product(_product(a, w), w.t())
"""


def test_a_change_of_our_source_recompiles_only_the_graphs_that_call_us(tmp_path):
    package = shutil.copytree(ROOT / "tritongemm", tmp_path / "installed" / "tritongemm")

    def run():
        variables = {"PYTHONPATH": package.parent, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
        done = python(HERE / "compile_in_a_new_process.py", **variables)
        return json.loads(done.stdout.splitlines()[-1])

    before = run()
    with open(package / "__init__.py", "a") as file:
        file.write(LATER_RELEASE)
    after = run()
    assert (before["derivative"]["value"], after["derivative"]["value"]) == (32, 64)
    assert (before["decomposition"]["value"], after["decomposition"]["value"]) == (32, 32 * 32)
    assert after["not ours"] == {"value": 32, "cached": True}


def test_an_operator_that_may_change_has_our_source_in_its_name():
    """Inductor's own cache knows no more of an operator than that."""
    for op in accumulate, finish:
        _, overload = op.name().split(".v")
        assert SOURCE_DIGEST.startswith(overload)
