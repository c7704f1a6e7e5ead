"""From tensors to a loaded program, through a cache."""

import threading
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from tritongemm import checks, devices, kernels, layout, settings, shapes
from tritongemm.call import Call
from tritongemm.compat import compiler, runtime
from tritongemm.kernels import launch
from tritongemm.problem import NO_EXTRAS, VECTOR_BYTES, Config, Epilogue, Problem, ceil_div
from tritongemm.tuning import cost, timing, tuner

MAX_CACHED = 2048
MAX_INDEX = 2**31 - 2**20  # Rows, columns and tiles are counted in 32 bits, rounded up to a tile.

_cache: OrderedDict[tuple[Any, ...], "Executable"] = OrderedDict()
_lock = threading.RLock()  # Timings on two threads at once would measure each other.


class IllegalConfigError(ValueError):
    pass


class Executable:
    """A problem and, from its first use, the program that runs it. It holds no tensor."""

    def __init__(
        self, problem: Problem, result: Tensor, device: torch.device, forced: Config | None
    ) -> None:
        self.problem, self.device, self.forced = problem, device, forced
        self.shape, self.dtype, self.empty = tuple(result.shape), result.dtype, not result.numel()
        self.allocate = runtime.allocator(self.shape, self.dtype, device)
        # A split of K changes the bits, so in deterministic mode timing must not pick one.
        self.tune = settings.current.tuning == "auto" and not runtime.is_deterministic()
        self.choice: tuner.Choice | None = None

    def choose(self) -> tuner.Choice:
        with _lock, devices.selected(self.problem.device):
            if self.choice:
                return self.choice
            if self.forced:
                choice = tuner.first_that_fits(self.problem, [self.forced], "given as config=")
            else:
                choice = tuner.choose(self.problem, self.tune and not self.empty)
            if not choice.provisional:
                self.choice = choice
            return choice

    def autotune(self) -> None:
        with _lock, devices.selected(self.problem.device):
            if not timing.is_possible():
                raise RuntimeError("autotune: kernels cannot be timed during graph capture")
            if timing.is_meaningful() and not self.empty and not runtime.is_deterministic():
                self.choice = tuner.tune(self.problem, cost.ranked(self.problem))

    def __call__(self, call: Call, out: Tensor | None) -> Tensor:
        stream = 0 if compiler.INTERPRETING else runtime.current_stream(self.problem.device.index)
        if stream is None:
            with devices.selected(self.problem.device):
                return self(call, out)
        if out is None:
            out = self.allocate()
        if self.empty:
            return out
        program = (self.choice or self.choose()).program
        if self.problem.epilogue.scaled:
            args = call.a, call.b, out, call.read_extras(), float(call.alpha), float(call.beta)
        else:
            args = call.a, call.b, out, call.extras, 1.0, 1.0
        try:
            launch.run(program, stream, args)
        except torch.OutOfMemoryError:  # For a workspace, and so before any launch.
            with _lock:
                choice = tuner.without_workspace(self.problem)
            if not choice:
                raise
            launch.run(choice.program, stream, args)
        return out

    def clobbers(self, call: Call, out: Tensor) -> bool:
        """Whether writing to `out` could change an element that is still to be read."""
        start = out.data_ptr()
        end = start + (out.nbytes if out.is_contiguous() else layout.extent(out))
        reads = [(call.a, self.problem.a), (call.b, self.problem.b)]
        # A bias that *is* the output is safe: each element is read by the block that writes it.
        bias, layout_of_bias = call.extras.bias, self.problem.extras.bias
        if bias is not None and layout_of_bias and not bias.is_set_to(out):
            reads.append((bias, layout_of_bias))
        return any(start - x.span * t.itemsize < t.data_ptr() < end for t, x in reads)


def run(call: Call) -> Tensor:
    """Run a call on real tensors, below autograd."""
    executable, out = find(call), call.out
    if out is not None:
        checks.output(call.name, out, executable.dtype, executable.device)
        if out.shape != executable.shape or executable.clobbers(call, out):
            return checks.copy_to_output(call.name, executable(call, None), out)
        if not out.is_contiguous() or out.data_ptr() % VECTOR_BYTES:
            executable = find(call, out)
    return executable(call, out)


def find(call: Call, out: Tensor | None = None) -> Executable:
    """What runs the call into a new tensor, or into one laid out as `out`.

    The key holds all that checks and compilation depend on, so a hit needs neither.
    """
    name, a, b, extras, alpha, beta, out_dtype, precision, _, activation, transposed, config = call
    if precision is None and a.dtype is torch.float32:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"
    scaled, invariant = bool(alpha != 1 or beta != 1), settings.current.batch_invariant
    try:
        key = (
            name,
            _key(a),
            _key(b),
            out is None or _key(out),
            extras is NO_EXTRAS or (bool(beta == 0), *[x is None or _key(x) for x in extras]),
            scaled,
            out_dtype,
            precision,
            activation,
            transposed,
            config,
            invariant,
            settings.current.tuning,
            runtime.is_deterministic(),
        )
        return _cache[key]
    except (KeyError, RuntimeError, TypeError):  # What has no key, the checks refuse.
        pass

    call = call.upright()
    shape, dtype = checks.result(call)
    result = torch.empty(shape, dtype=dtype, device="meta") if out is None else out
    problem = _describe(call, result, precision, scaled, invariant)
    _check_limits(name, problem)
    if config and not kernels.is_legal(problem, config):
        limits = "these strides and batch invariance" if invariant else "these strides"
        raise IllegalConfigError(f"plan: [{config}] cannot run {problem} with {limits}")
    with _lock:
        if len(_cache) >= MAX_CACHED:
            _cache.popitem(last=False)
        return _cache.setdefault(key, Executable(problem, result, a.device, config))


def _describe(
    call: Call, result: Tensor, precision: str | None, scaled: bool, invariant: bool
) -> Problem:
    a, b, read = call.a, call.b, call.read_extras()
    if shapes.has_block_scales(call):
        precision = "blocks"
    elif not precision or (a.dtype != torch.float32 and call.name != "scaled_mm"):
        precision = "ieee"
    left, right, out, extras = layout.operands(a, b, result, read, precision == "blocks")
    ragged = shapes.RAGGED[a.dim(), b.dim()] if extras.offsets else None
    device, epilogue = devices.describe(a.device), Epilogue(scaled, call.activation)
    return Problem(device, left, right, out, precision, extras, epilogue, ragged, invariant)


def _key(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES


def _check_limits(name: str, problem: Problem) -> None:
    tiles = problem.most_tiles(ceil_div(problem.m, 16), ceil_div(problem.n, 16))
    if max(problem.m, problem.n, problem.k, tiles) > MAX_INDEX:
        raise RuntimeError(
            f"{name}: {problem} is too large: M, N, K and the number of 16×16 tiles "
            f"must each be at most {MAX_INDEX}"
        )
