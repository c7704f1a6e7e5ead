"""The kernels: one file for each main loop. `device/` has the Triton functions that they share."""

from tritongemm.compat.compiler import HAS_GLUON
from tritongemm.kernels.general import General
from tritongemm.kernels.kernel import Kernel
from tritongemm.kernels.packed import Packed
from tritongemm.kernels.persistent import Persistent
from tritongemm.kernels.pointwise import Pointwise
from tritongemm.kernels.split_float32 import SplitFloat32
from tritongemm.kernels.split_in_loop import SplitInLoop
from tritongemm.kernels.thin import Thin

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        General(),
        Persistent(),
        SplitFloat32(),
        SplitInLoop(),
        Thin(),
        Packed(),
        Pointwise(),
    )
}
if HAS_GLUON:
    from tritongemm.kernels.specialised.kernel import Specialised
    from tritongemm.kernels.specialised_packed.kernel import SpecialisedPacked

    KERNELS |= {kernel.name: kernel for kernel in (Specialised(), SpecialisedPacked())}
