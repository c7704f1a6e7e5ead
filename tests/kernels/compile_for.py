"""What there is to compile for a GPU, which need not be here. `compiling.py` compiles it."""

import dataclasses
import itertools
import re
from pathlib import Path
from unittest.mock import patch

import torch

import tritongemm
from tests import calls
from tests.calls import described, gpu, meta, plain
from tests.formulas.functions import everything, swiglu_derivative
from tests.weights.making import call_of
from tritongemm import rewrites
from tritongemm.compat import dispatcher
from tritongemm.dispatch import operators, routing
from tritongemm.dispatch.fp8.casts import Cast
from tritongemm.dispatch.pointwise import Pointwise
from tritongemm.dispatch.reducing import forward
from tritongemm.formulas import derivatives, expression
from tritongemm.formulas.parsing import parse
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import triangle
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call
from tritongemm.runtime.compiling import binaries
from tritongemm.tuning.candidates import candidates, every_tile, is_lean, is_legal
from tritongemm.tuning.cost import estimates
from tritongemm.weights.formats import FORMATS

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
SIZE = 4096
THIN_SHAPES = (3, SIZE), (SIZE, SIZE)
# The scales of two 8-bit operands.
LINES = meta(SIZE, 1, dtype=F32), meta(1, 1, dtype=F32)
BLOCKS = meta(SIZE, 32, dtype=F32), meta(32, 32, dtype=F32)


def launchable():
    """The name of every kernel in the source. Only a function that is launched has this prefix."""
    source = "".join(x.read_text() for x in Path(tritongemm.__file__).parent.rglob("*.py"))
    return set(re.findall(r"^def tritongemm_(\w+)", source, re.MULTILINE))


def fp8_casts(arch):
    """The launches for one matrix, and for a formula with two results."""
    pair = expression.formula(*(expression.tensor("x") * expression.tensor(y) for y in "yz"))
    for cast in [Cast(True, False), Cast(True, True), Cast(True, True, pair)] * (arch >= 89):
        call = Call(cast, tuple(meta(1000, 4096) for _ in cast.formula.inputs))
        yield from cast.program(gpu(arch), call.layouts(cast.results(call.tensors)))


def written(function, *args):
    """The call that `epilogue(function)` makes."""
    with patch.object(routing, "run_all", side_effect=lambda call: [call]):
        returned = tritongemm.epilogue(function)(*args)
    return returned[0] if type(returned) is tuple else returned


def gradient_of(call):
    formula = parse(call.operation.formula)
    derived = derivatives.backward(formula, (0,), formula.inputs).formula
    operation = Pointwise("backward", derived, (BF16,) * len(derived.outputs))
    return Call(operation, tuple(meta(SIZE, SIZE) for _ in derived.inputs))


def reducing(function, *args):
    """The calls of the kernel and of the passes that `epilogue(function)` makes, if it reduces."""
    made = []

    def record(call):
        made.append(call)
        return operators.uninitialised(call)

    with patch.object(cache, "run", record), patch.object(routing, "run_all", forward.compute):
        tritongemm.epilogue(function)(*args)
    return made


def scaled(dtype, scales):
    x = meta(SIZE, SIZE, dtype=dtype)
    return calls.scaled(x, x.T, *scales, out_dtype=BF16)


def byte(arch):
    return torch.float8_e4m3fn if arch >= 89 else torch.int8


def quantized(arch, function, *args, **kwargs):
    """The problem of a call with a quantised weight."""

    def is_plain(tensors):
        return not any(isinstance(x, tritongemm.QuantizedWeight) for x in tensors)

    with patch.object(dispatcher, "is_plain", is_plain):  # Meta tensors are not.
        return described(arch, call_of(function, *args, **kwargs))


def tiles(arch):
    """A problem and a config for each tile of each kernel."""
    size, x = (SIZE, SIZE, SIZE), meta(SIZE, SIZE)
    everywhere = [plain(arch, *size), plain(arch, *size, torch.float64)]
    everywhere += [plain(arch, *size, F32, "bf16x6"), described(arch, scaled(byte(arch), LINES))]
    with_tma = [plain(arch, *size, F32, precision) for precision in ("tf32", "fp16x3")]
    for case in everywhere + with_tma:
        for config in candidates(case):
            is_plain = config.splits == 1 and not (config.peel or config.repack or config.swap)
            if is_plain and (case in everywhere or config.kernel != "general"):
                yield case, config

    # Half of the thin tiles have their matrices stacked.
    for dtype, batch in (F32, ()), (BF16, (64,)):
        case = described(arch, calls.dense(*(meta(*batch, *x, dtype=dtype) for x in THIN_SHAPES)))
        for config in KERNELS["thin"].configs(case)[len(batch) :: 2]:
            yield case, config

    # The packed tiles take the formats in turn.
    linears = [quantized(arch, tritongemm.linear, x, tritongemm.quantize(x, f)) for f in FORMATS]
    for case, config in zip(itertools.cycle(linears), KERNELS["packed"].configs(linears[0])):
        if is_legal(case, config):
            yield case, config


def other_problems(arch):
    """Every other kind of problem, mostly with the cost model's first choice."""
    size, x = (SIZE, SIZE, SIZE), meta(SIZE, SIZE)
    ends, ids = meta(8, dtype=torch.int32), meta(SIZE, 1, dtype=torch.int64)
    every_operator = written(everything, meta(64, SIZE), x.T, meta(SIZE), ids[:64], 2.0)
    for call in (
        scaled(torch.int8, LINES),
        scaled(byte(arch), BLOCKS),
        calls.fused(x, x.T, meta(SIZE), "gelu", residual=x),
        calls.fused(meta(64, 32), meta(64, 32).T, meta(64)),  # It takes one step.
        calls.fused(x, x.T, None, "silu", up=x.T, saves=True),
        calls.grouped(x, meta(8, SIZE, SIZE).mT, ends),
        calls.grouped(x, x.T, ends),
        written(lambda p, r, c, m: (p * r * c, m & (p > 0)), x, x.T, ids, x[0], x.bool()),
        written(lambda p, y, z: (p + y.float() * z).float(), x, x.T, x.to(byte(arch)), x.double()),
        gradient_of(written(lambda p, y: torch.nn.functional.gelu(p) * y, x, x.T, x)),
        *reducing(lambda p: (p.logsumexp(0), p.argmin(1)), x[:-3], x[:-8].T),
        *reducing(
            lambda p: (p.topk(3, largest=False).values, (p > 0).sum(1)), x.float(), x.float()
        ),
    ):
        case = described(arch, call)
        yield case, estimates.ranked(case)[0]
    case = described(arch, every_operator)
    yield case, min(candidates(case), key=lambda config: config.block_m * config.block_n)

    # TF32, triangles, long sums and complex numbers.
    for case in (
        plain(arch, *size, F32, "tf32"),
        triangle.recognised(plain(arch, *size)),
        triangle.recognised(plain(arch, *size, F32, "bf16x6")),
        described(arch, calls.dense(x, x.T, out_dtype=F32)),
        described(arch, calls.dense(*[meta(256, 256, dtype=torch.complex64).conj()] * 3)),
    ):
        yield case, estimates.ranked(case)[0]

    yield from quantized_problems(arch)

    operands = meta(4099, 4099, dtype=F16), meta(1, 4099, dtype=F16).T, meta(1, dtype=F16)
    awkward = described(arch, calls.dense(*operands))
    for kernel in {config.kernel for config in candidates(awkward) if config.repack}:
        best = [c for c in candidates(awkward) if c.kernel == kernel and c.repack]
        yield awkward, dataclasses.replace(best[-1], splits=2)


def specialised(arch):
    """Each of that kernel's loops, with each kind of input and output."""
    x, y, ids = meta(SIZE, SIZE), meta(SIZE, SIZE), meta(SIZE, 1, dtype=torch.int64)
    for call in (
        written(swiglu_derivative, x, x, x, y),
        written(lambda p, row: (p, torch.ones_like(p), row.expand_as(p)), x.T, x, x[0]),
        written(lambda p, ids, scale: p * scale * (ids > 0), x, x.T, ids, 2.0),
        reducing(lambda p: (p.logsumexp(0), p.argmin(1)), x[:-3], x[:-8].T)[0],
        calls.fused(x, x.T, x[0], residual=y.T),
        calls.fused(x, x.T, None, "silu", up=y.T, saves=True),
        calls.dense(x.T, x, out_dtype=F32),
        *(scaled(byte(arch), scales) for scales in (LINES, BLOCKS)),
    ):
        case = described(arch, call)
        configs = [x for x in candidates(case) if x.kernel == "specialised"]
        assert bool(configs) == (arch == 90), case
        yield from ((case, config) for config in configs[:1])
    case = described(arch, calls.fused(x.T, x, x[0], residual=y))
    shared = [x for x in every_tile(case) if x.kernel == "specialised" and x.warps == 8]
    shared = [x for x in shared if is_lean(case, x)]
    yield from ((case, config) for config in shared if config.swap == (config.block_n > 256))
    case = described(arch, written(lambda p, c, d: p * c + d, x, y.T, x[0], y[0]))
    shared = [x for x in candidates(case) if x.kernel == "specialised" and x.block_n > 256]
    yield from ((case, config) for config in shared if not config.swap)
    integers = described(arch, scaled(torch.int8, BLOCKS))
    assert all(config.kernel != "specialised" for config in candidates(integers))


def specialised_packed(arch):
    """Each of that kernel's tiles, with the formats in turn, and slices of K."""
    x, every = meta(SIZE, SIZE), itertools.cycle(FORMATS)
    # The largest tiles have too little shared memory, or too few registers, for wider codes.
    of_four_bits = itertools.cycle(["nvfp4", "int4", "nf4"])
    for config in KERNELS["specialised_packed"].listed(2):
        formats = of_four_bits if config.block_n > 128 else every
        w, is_gated = tritongemm.quantize(x, next(formats)), config.block_n == 256
        function = tritongemm.gated_linear if is_gated else tritongemm.linear
        case = quantized(arch, function, x[:512], w, w if is_gated else x[0])
        assert is_legal(case, config) == (arch == 90), case
        if arch == 90:
            yield case, dataclasses.replace(config, splits=1 + (config.block_m == 96))


def _decoding_in_the_loop(case):
    return case, next(config for config in estimates.ranked(case) if config.kernel == "packed")


def quantized_problems(arch):
    x, ends = meta(SIZE, SIZE), meta(8, dtype=torch.int32)
    w, experts = tritongemm.quantize(x, "int4"), tritongemm.quantize(meta(8, SIZE, SIZE), "mxfp4")
    for case in (
        quantized(arch, tritongemm.gated_linear, x[:64], w, w),
        quantized(arch, tritongemm.matmul, x[:16].half(), w),
        quantized(arch, tritongemm.grouped_mm, x[:64], experts.mT, offs=ends),
    ):
        yield _decoding_in_the_loop(case)
    if arch >= 89:
        w = tritongemm.quantize(x, "fp8", activations="fp8")
        case = quantized(arch, tritongemm.linear, x, w)
        yield case, estimates.ranked(case)[0]


def decoders(arch):
    """Each format's decoder, which has branches for the dtype that it gives and for its scales'."""
    x, unpacking = meta(SIZE, SIZE), None
    for format, dtype in itertools.product(FORMATS, (BF16, F16)):
        weights = [tritongemm.quantize(x.to(dense), format) for dense in (BF16, F16, F32)]
        few_rows = quantized(arch, tritongemm.linear, x[:16].to(dtype), weights[0])
        yield _decoding_in_the_loop(few_rows)
        for w in weights:
            case = quantized(arch, tritongemm.linear, x.to(dtype), w)
            unpacking = unpacking or next(
                config for config in estimates.ranked(case) if config.repack
            )
            yield case, unpacking


def specialisations(case, config):
    program = rewrites.program(case, config, estimates.for_strip)
    return [binaries.specialise(launch, case.device.arch) for launch in program]
