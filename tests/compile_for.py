"""`python -m tests.compile_for ARCH`: compile the configs for a GPU that need not be here."""

import dataclasses
import sys

import torch

from tritongemm import kernels, layout
from tritongemm.compat import compiler
from tritongemm.kernels import gradient
from tritongemm.kernels.launch import example_steps
from tritongemm.problem import Device, Epilogue, Extras, Problem
from tritongemm.tuning import cost

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
BF16, F32 = torch.bfloat16, torch.float32


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem(arch, m, n, k, dtype, precision="ieee", activation=None, ragged=None, **extras):
    device = Device(f"sm_{arch}", arch, 108, SHARED_KB[arch] * 1024, 40 << 20)
    a, b = meta(m, k, dtype=dtype), meta(*[8] * (ragged == "m"), n, k, dtype=dtype).mT
    out = meta(*[8] * (ragged == "k"), m, n, dtype=BF16 if dtype.itemsize == 1 else dtype)
    *operands, described = layout.operands(a, b, out, Extras(**extras), precision == "blocks")
    return Problem(device, *operands, precision, described, Epilogue(False, activation), ragged)


def cases(arch):
    """Each tile once, then the model's first choice for every other kind of problem."""
    size = 4096, 4096, 4096
    scales = {"scale_a": meta(4096, 1, dtype=F32), "scale_b": meta(1, 1, dtype=F32)}
    blocks = {"scale_a": meta(4096, 32, dtype=F32), "scale_b": meta(32, 32, dtype=F32)}
    byte = torch.float8_e4m3fn if arch >= 89 else torch.int8
    everywhere = [problem(arch, *size, BF16), problem(arch, *size, torch.float64)]
    everywhere += [problem(arch, *size, F32, "bf16x6"), problem(arch, *size, byte, **scales)]
    with_tma = [problem(arch, *size, F32, precision) for precision in ("tf32", "fp16x3")]
    for case in everywhere + with_tma:
        for config in kernels.candidates(case):
            plain = config.splits == 1 and not (config.peel or config.repack or config.swap)
            if plain and (case in everywhere or config.kernel != "general"):
                yield case, config

    bias, offsets = meta(4096), meta(8, dtype=torch.int32)
    for case in (
        with_tma[0],
        problem(arch, *size, torch.int8, **scales),
        problem(arch, *size, byte, "blocks", **blocks),
        problem(arch, *size, BF16, "ieee", "gelu", bias=bias, residual=meta(4096, 4096)),
        problem(arch, *size, BF16, "ieee", "silu", up=meta(4096, 4096).T, saved=meta(2, *size[:2])),
        *(problem(arch, *size, BF16, ragged=ragged, offsets=offsets) for ragged in "mk"),
    ):
        yield case, cost.ranked(case)[0]
    awkward = problem(arch, 4099, 1, 4099, torch.float16, bias=meta(1, dtype=torch.float16))
    for kernel in {config.kernel for config in kernels.candidates(awkward)}:
        best = [c for c in kernels.candidates(awkward) if c.kernel == kernel and c.repack]
        yield awkward, dataclasses.replace(best[-1], splits=2)


def main(arch):
    for case, config in cases(arch):
        steps = example_steps(kernels.build(case, config, cost.first), case)
        if case.extras.saved:
            steps.append(gradient.prepare(case.device, "gelu", case.out, case.out, 2))
        for launch, args in steps:
            with compiler.compiling():
                binary = launch.binary(args).compile()
            used = binary.metadata.shared
            assert used <= case.device.shared_bytes, f"{case}: [{config}] needs {used} bytes"
            if case.a.dtype.itemsize <= 2 and binary.name.endswith(config.kernel):
                assert "mma" in binary.asm["ptx"], f"[{config}] has no tensor-core instruction"
            print(binary.name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
