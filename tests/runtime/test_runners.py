"""Both runners give the driver what Triton's own launcher does."""

import pytest

from tests.reference import ON_GPU, python
from tritongemm.compat.interpreter import TRITON_VERSION
from tritongemm.runtime.launching import building
from tritongemm.tuning import folder


@pytest.mark.skipif(ON_GPU, reason="the other tests use the real driver")
@pytest.mark.skipif(TRITON_VERSION == (3, 6), reason="its launcher takes no descriptor in a tuple")
@pytest.mark.parametrize("arch", [90, 100])
def test_launch_parameters(arch, runner_library, tmp_path):
    folder.write(building.file(), runner_library.read_bytes())
    module = "tests.runtime.launch_parameters"
    assert len(python("-m", module, tmp_path, arch, TRITON_INTERPRET=None).stdout.splitlines()) == 5
