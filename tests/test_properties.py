"""Any operator, shape, layout, dtype, epilogue and config agrees with float64.

Each example is one structure, run at SIZES sets of sizes that mostly share a compiled kernel.
TRITONGEMM_TEST_EXAMPLES is the number of examples for each of the SHARDS.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from tests.reference import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    ON_GPU,
    Guarded,
    assert_fused,
    assert_right,
    assert_scaled,
    by_torch,
    spread_groups,
)
from tests.test_scaled import SCALINGS, scales
from tritongemm import checks, kernels, planning
from tritongemm.call import Call
from tritongemm.problem import Extras

SHARDS = 16
SIZES = 16 if ON_GPU else 1
EXAMPLES = int(os.environ.get("TRITONGEMM_TEST_EXAMPLES", 2 if ON_GPU else 8))


def assert_like_a_gemm(result, a, b, bias=None, **arguments):
    """`assert_right`, with torch's error taken on the same values padded to whole tiles.

    For a thin or unaligned operand torch leaves its tensor cores, or sums in a tree, and a forced
    config cannot follow it there.
    """
    m, n = result.shape[-2:]

    def padded(a, b, dtype):
        a, b = (F.pad(x, (0, -x.shape[-1] % 64, 0, -x.shape[-2] % 64)) for x in (a, b))
        return by_torch(a, b, dtype)[..., :m, :n]

    assert_right(result, a, b, bias, peer=padded, **arguments)


def dense(draw, matrix, m, n, k):
    batch = draw.choice([(), (), (2,), (2, 3)])
    a, b = (matrix(*[draw.choice([s, s, 1]) for s in batch], *x) for x in ((m, k), (k, n)))
    if a.dtype == torch.int8:
        return Call("matmul", a, b, out_dtype=torch.int32), lambda out: assert_right(out, a, b)
    bias = draw.choice([lambda: None, lambda: matrix(1, n), lambda: matrix(m, n)])()
    alpha, beta = draw.choice([(1, 1), (0.5, -3), (2, 0)])
    wide = torch.float32 if a.itemsize == 2 and draw.random() < 0.3 else None
    precision = draw.choice(checks.PRECISIONS) if a.dtype == torch.float32 else None
    call = Call("matmul", a, b, Extras(bias), alpha, beta, wide, precision)
    return call, lambda out: assert_like_a_gemm(
        out, a, b, bias, alpha=alpha, beta=beta, precision=precision
    )


def fused(draw, matrix, m, n, k):
    a, b = matrix(*draw.choice([(), (2,)]), m, k), matrix(k, n)
    name = draw.choice(list(ACTIVATIONS))
    if name and draw.random() < 0.5:
        extras = Extras(up=matrix(k, n))
    else:
        extras = Extras(*(matrix(rows, n) if draw.random() < 0.6 else None for rows in (1, m)))
    call = Call("linear", a, b, extras, activation=name)
    return call, lambda out: assert_fused(out, a, b, extras.bias, name, extras.up, extras.residual)


def scaled(draw, matrix, m, n, k):
    a, b, (scale_a, scale_b) = matrix(m, k), matrix(k, n), scales(draw.choice(SCALINGS), m, n, k)
    bias = draw.choice([None, torch.randn(n, device=DEVICE)])
    extras = Extras(bias, scale_a=scale_a, scale_b=scale_b)
    dtype, precision = draw.choice([torch.bfloat16, torch.float32]), draw.choice([None, "fast"])
    call = Call("scaled_mm", a, b, extras, out_dtype=dtype, precision=precision)
    return call, lambda out: assert_scaled(out, a, b, scale_a, scale_b, bias)


def grouped(draw, matrix, m, n, k):
    ragged, groups = draw.choice("mnk"), draw.randint(1, 5)
    a, b = matrix(*[groups] * (ragged == "n"), m, k), matrix(*[groups] * (ragged == "m"), k, n)
    size = {"m": m, "n": n, "k": k}[ragged]
    ends = torch.randint(size + 8, (groups,), device=DEVICE).sort().values.int()
    call = Call("grouped_mm", a, b, Extras(offsets=ends))
    return call, lambda out: assert_like_a_gemm(out, *spread_groups(a, b, ends))


OPERATORS = {
    dense: [*DTYPES, torch.float32, torch.int8],
    fused: [*DTYPES, torch.bfloat16],
    scaled: [*checks.FP8, torch.int8],
    grouped: [*DTYPES, torch.bfloat16],
}


def run_case(draw, growth):
    operator = draw.choice([dense, *OPERATORS])
    dtype, tidy = draw.choice(OPERATORS[operator]), draw.random() < 0.5

    def guarded(*shape, dtype=dtype, fill=True):
        odd = {} if tidy else {"shift": draw.choice([0, 1, 3]), "step": draw.choice([1, 1, 2])}
        return Guarded(*shape, dtype=dtype, transposed=draw.random() < 0.5, fill=fill, **odd)

    # Growing by whole vectors keeps the alignment, and so the specialisation.
    sizes = [draw.choice([16, 48, 144] if tidy else [1, 2, 7, 16, 33, 130]) for _ in range(3)]
    sizes = [size + 16 * more * (size > 1) for size, more in zip(sizes, growth, strict=True)]
    call, verify = operator(draw, lambda *shape: guarded(*shape).tensor, *sizes)
    shape, dtype = checks.result(call)
    out = guarded(*shape, dtype=dtype, fill=False)

    # A kernel first, or the many configs of `general` would crowd the others out.
    configs = kernels.candidates(planning.find(call, out.tensor).problem)
    kernel, position = draw.choice(sorted({c.kernel for c in configs})), draw.random()
    configs = [config for config in configs if config.kernel == kernel]
    return call._replace(out=out.tensor), configs[int(position * len(configs))], verify, out


@pytest.mark.parametrize("shard", range(SHARDS))
def test_everything_agrees_with_float64(shard, launches, record_property):
    cases = []

    @seed(shard)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**64))
    def check(number):
        draw, config = random.Random(f"{shard} {number}"), None
        torch.manual_seed(draw.getrandbits(32))
        growths = [draw.choices(range(41 if ON_GPU else 3), k=3) for _ in range(SIZES)]
        state = draw.getstate()
        for sizes in growths:
            draw.setstate(state)
            call, drawn, verify, out = run_case(draw, sizes)
            if not (config and kernels.is_legal(planning.find(call, call.out).problem, config)):
                config = drawn
            executable = planning.find(call._replace(config=config), call.out)
            note(f"{executable.problem} [{config}]")
            verify(executable(call, call.out))
            out.assert_intact()
            cases.append((executable.problem, config))

    check()
    record_property("cases", len(set(cases)))
    assert len(launches) >= len(cases) >= EXAMPLES * SIZES
