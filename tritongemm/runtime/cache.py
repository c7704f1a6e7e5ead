"""Finds the executable that runs a call, and keeps it for later calls of the same kind."""

import threading
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.rewrites import complex64, fold, triangle, unaligned
from tritongemm.runtime import devices, outputs, settings
from tritongemm.runtime.call import Call, NoKernelError, Result
from tritongemm.runtime.executable import Executable
from tritongemm.runtime.fixed import Untuned
from tritongemm.runtime.launching import native
from tritongemm.runtime.settings import Mode
from tritongemm.runtime.tuned import Tuned
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import MAX_INDEX, VECTOR_BYTES, ceil_div
from tritongemm.tuning import candidates, sample

MAX_CACHED = 4096  # An executable takes about 15 KB, so this is about 60 MB.
SMALLEST_TILE = 16  # The general kernel's smallest side, which makes the most tiles to count.
_HAVE_PRECISIONS = torch.float32, torch.complex64

_cache: OrderedDict[tuple[Any, ...], Executable] = OrderedDict()
_lock = threading.Lock()


class IllegalConfigError(ValueError):
    """The call names a config that cannot run its problem."""


def run(call: Call) -> list[Tensor]:
    """Run a call on real tensors, below autograd."""
    if results := native.run_below_autograd(call):
        return results
    executable, out = find(call), call.out
    native.poll()
    if out is not None:
        (result,) = executable.results
        outputs.check(call.operation.name, out, result.dtype, executable.device)
        if out.shape != result.shape or executable.clobbers(call.tensors, out):
            return [outputs.copy(call.operation.name, executable(call, None)[0], out)]
        if not out.is_contiguous() or out.data_ptr() % VECTOR_BYTES or out.is_conj():
            executable = find(call, out)
    try:
        return executable(call, out)
    finally:
        native.remember(call, executable)


def find(call: Call, out: Tensor | None = None) -> Any:
    """Return the executable that runs the call into new tensors, or into one laid out as `out`.

    The key holds all that the operation's checks and the binaries depend on, so a hit skips both.
    """
    operation, tensors, _, _, config = call
    try:
        allows_tf32 = tensors[0].dtype in _HAVE_PRECISIONS and settings.allows_tf32()
        mode = settings.current, allows_tf32, dispatcher.is_deterministic()
        layouts = [x is None or _key(x) for x in tensors]
        key = operation, config, mode, _shares_memory(tensors), out is None or _key(out), *layouts
        _cache.move_to_end(key)
        return _cache[key]
    except (AttributeError, KeyError, RuntimeError, TypeError):
        pass  # The call is new, or no key can be made of it, and then the checks below refuse it.

    results = operation.results(tensors)
    if reason := devices.why_unsupported(tensors[0].device):
        raise NoKernelError(f"{operation.name}: no kernel for {reason}")
    if hasattr(operation, "program"):
        new: Executable = Untuned(call, Mode(*mode), results, devices.describe(tensors[0].device))
    else:
        new = _tuned(call, Mode(*mode), results, out)
    with _lock:
        while len(_cache) >= MAX_CACHED:
            _cache.popitem(last=False)
        return _cache.setdefault(key, new)


def _tuned(call: Call, mode: Mode, results: list[Result], out: Tensor | None) -> Tuned:
    described = _describe(call, mode, results, out, call.tensors[0].device)
    problem = _rewritten(described, call, out)
    _check_limits(call.operation.name, problem)
    if call.config and not candidates.is_legal(problem, call.config):
        limits = "these strides and batch invariance" if problem.invariant else "these strides"
        raise IllegalConfigError(f"plan: [{call.config}] cannot run {problem} with {limits}")
    return Tuned(call, mode, results, problem, sample.inputs(described))


def problem_of(call: Call, device: torch.device, options: settings.Settings) -> Problem:
    """Return the problem that a call on meta tensors would be on this device. Nothing is kept."""
    mode = Mode(options, settings.allows_tf32(), dispatcher.is_deterministic())
    described = _describe(call, mode, call.operation.results(call.tensors), None, device)
    return _rewritten(described, call, None)


def clear() -> None:
    _cache.clear()
    native.clear()


def executables() -> list[Tuned]:
    """Return the cached executables that have a problem to tune, most recently used last."""
    return [x for x in _cache.copy().values() if isinstance(x, Tuned)]


def _key(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.data_ptr() % VECTOR_BYTES == 0


def _shares_memory(tensors: tuple[Any, ...]) -> bool:
    """Whether a product's two operands start at one address. Meta tensors have no address."""
    return len(tensors) > 1 and 0 != tensors[0].data_ptr() == tensors[1].data_ptr()


def _describe(
    call: Call, mode: Mode, results: list[Result], out: Tensor | None, device: torch.device
) -> Problem:
    """Return the call's problem, with its batch folded and the options applied to it."""
    problem = call.operation.problem(devices.describe(device), call.layouts(results, out))
    if problem.dtype in _HAVE_PRECISIONS:
        precision = call.operation.precision or mode.float32_precision
        problem = replace(problem, arithmetic=precision)
    return fold.folded(replace(problem, invariant=mode.settings.batch_invariant))


def _rewritten(problem: Problem, call: Call, out: Tensor | None) -> Problem:
    """Apply the rewrites that no config chooses."""
    if problem.dtype == torch.complex64:
        tensors = enumerate((*call.tensors, out))
        conjugated = [i for i, x in tensors if x is not None and x.is_conj()]
        problem = complex64.as_real(problem, conjugated)
    elif _shares_memory(call.tensors):
        problem = triangle.recognised(problem)
    return unaligned.if_trivial(problem)


def _check_limits(name: str, problem: Problem) -> None:
    grid = ceil_div(problem.m, SMALLEST_TILE), ceil_div(problem.n, SMALLEST_TILE)
    if max(problem.m, problem.n, problem.k, problem.most_tiles(*grid)) > MAX_INDEX:
        raise RuntimeError(
            f"{name}: {problem} is too large: M, N, K and the number of 16×16 tiles "
            f"must each be at most {MAX_INDEX}"
        )
