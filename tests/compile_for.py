"""`python -m tests.compile_for ARCH`: compile the configs for a GPU that need not be here."""

import dataclasses
import sys

import torch

from tritongemm import kernels, layout
from tritongemm.compat import compiler
from tritongemm.kernels.launch import example_steps
from tritongemm.problem import Device, Epilogue, Problem

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def problem(arch, m, n, k, dtype, precision="ieee", bias=False):
    device = Device(f"sm_{arch}", arch, 108, SHARED_KB[arch] * 1024, 40 << 20)
    a, b, out = (torch.empty(s, dtype=dtype, device="meta") for s in ((m, k), (n, k), (m, n)))
    described = layout.operands(a, b.T, out, out[0] if bias else None)
    return Problem(
        device, *described[:3], precision, Epilogue(described[3] if bias else None, bias)
    )


def cases(arch):
    """Each tile once, then the other kernels and the narrowest output."""
    modes = (torch.bfloat16, "ieee"), (torch.float32, "bf16x6"), (torch.float64, "ieee")
    for dtype, precision in (*modes, (torch.float32, "tf32")):
        square = problem(arch, 4096, 4096, 4096, dtype, precision)
        configs = kernels.candidates(square)
        if precision == "tf32":  # The general kernel's tiles are compiled already.
            configs = configs[:1] + [c for c in configs if c.kernel == "persistent"]
        yield from ((square, config) for config in configs if config.splits == 1)
    awkward = problem(arch, 4099, 1, 4099, torch.float16, bias=True)
    for kernel in {config.kernel for config in kernels.candidates(awkward)}:
        best = [c for c in kernels.candidates(awkward) if c.kernel == kernel and c.repack]
        yield awkward, dataclasses.replace(best[-1], splits=2)


def main(arch):
    for case, config in cases(arch):
        for launch, args in example_steps(kernels.build(case, config), case):
            with compiler.compiling():
                binary = launch.binary(args).compile()
            used = binary.metadata.shared
            assert used <= case.device.shared_bytes, f"{case}: [{config}] needs {used} bytes"
            if case.a.dtype == torch.bfloat16:
                assert "mma" in binary.asm["ptx"], f"[{config}] has no tensor-core instruction"
            print(binary.name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
