"""Our kernels for torch's own operators.

Once registered they stay, since another thread may be inside one; when they are switched off they
pass every call on. They sit at the BackendSelect key, just above the backends. So a kernel that
another library registers for CUDA is not in their way, and gets what they pass on.
"""

import functools
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher, dynamo
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.dispatch import checks
from tritongemm.dispatch.product import with_factors
from tritongemm.dispatch.results import RANKS
from tritongemm.ops.dense import dense
from tritongemm.ops.grouped import GROUPED
from tritongemm.runtime import cache, settings
from tritongemm.runtime.background import passing_by
from tritongemm.runtime.call import Call, NoKernelError, StandInError
from tritongemm.runtime.launching import native
from tritongemm.spec.sizes import VECTOR_BYTES, contiguous_strides, round_up
from tritongemm.tuning import timing

BACKENDS = ("CUDA", "CPU") if INTERPRETING else ("CUDA",)

_library = torch.library.Library("aten", "IMPL")
_is_on = _has_been_on = False


def _product(name: str, a: Tensor, b: Tensor, dtype: Any = None, *, out: Any = None) -> Tensor:
    """Run an operator that only multiplies, such as `mm`."""
    return cache.run(Call(dense(name, dtype), (a, b, None), out=out))[0]


def _added(
    name: str,
    input: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    activation: str | None = None,
) -> Tensor:
    """Run an operator that adds its product to an input, such as `addmm`."""
    product = dense(name, dtype)
    product = product._replace(activation=activation) if activation else product
    return cache.run(with_factors(Call(product, (a, b, input), (), out), alpha, beta))[0]


def _in_place(
    added: Callable[..., Tensor], input: Tensor, a: Tensor, b: Tensor, **factors: Any
) -> Tensor:
    """Run an operator such as `addmm_`, whose input must have the product's shape."""
    columns = b.shape[-1:] if b.dim() > 1 else ()
    product = *a.shape[-1 - max(input.dim() - len(columns), 1) : -1], *columns
    if input.shape != product:
        shape = tuple(input.shape)
        raise NoKernelError(f"in place: no kernel for a {shape} input, not of the product's shape")
    return added(input, a, b, out=input, **factors)


def _addbmm(input: Tensor, a: Tensor, b: Tensor, **rest: Any) -> Tensor:
    """Run `addbmm` as one `addmm`, in which the sum over the batch joins the sum over K."""
    dense("addbmm").results((a, b, None))
    if not a.dim() == b.dim() == 3 or len(a) != len(b):
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise RuntimeError(f"addbmm: expected two equal batches of matrices, not {shapes}")
    return _added("addmm", input, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **rest)


def _addmm_activation(
    input: Tensor, *operands: Tensor, use_gelu: bool = False, **rest: Any
) -> Tensor:
    checks.is_float("addmm", input)
    gelu = "gelu_tanh" if input.is_cuda else "gelu"  # On a GPU torch's is cuBLASLt's.
    return _added("addmm", input, *operands, activation=gelu if use_gelu else "relu", **rest)


def _grouped(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, dtype: Any = None, *, out: Any = None
) -> Tensor:
    if bias is not None:
        raise NoKernelError("grouped_mm: no kernel for a bias")
    product = GROUPED._replace(dtypes=(dtype,)) if dtype else GROUPED
    (result,) = cache.run(Call(product, (a, b, None, offs), out=out))
    # On a GPU torch pads the rows to whole vectors, and compiled code counts on that.
    width = result.shape[-1]
    padded = round_up(width, VECTOR_BYTES // result.itemsize)
    if out is not None or padded == width or not result.is_cuda:
        return result
    strides = contiguous_strides((*result.shape[:-1], padded))
    return result.new_empty_strided(result.shape, strides).copy_(result)


# The overloads that the functions below take. Inductor calls the out= forms. One that a later torch
# adds may have other arguments, so it stays torch's until it is listed here.
OVERLOADS = ("default", "out", "dtype", "dtype_out")
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "mm": partial(_product, "mm"),
    "bmm": partial(_product, "bmm"),
    "addmm": partial(_added, "addmm"),
    "addmm_": partial(_in_place, partial(_added, "addmm")),
    "baddbmm": partial(_added, "baddbmm"),
    "baddbmm_": partial(_in_place, partial(_added, "baddbmm")),
    "mv": partial(_product, "mv"),
    "addmv": partial(_added, "addmv"),
    "addmv_": partial(_in_place, partial(_added, "addmv")),
    "dot": partial(_product, "dot"),
    "vdot": lambda a, b, **out: _product("dot", a.conj(), b, **out),
    "addbmm": _addbmm,
    "addbmm_": partial(_in_place, _addbmm),
    "_addmm_activation": _addmm_activation,
    "_grouped_mm": _grouped,
}


@dynamo.never_a_frame
def _kernel(
    op: Any, ours: Callable[..., Tensor], keys: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Run a call of `op` with our function, or pass it on to the backend's own kernel."""
    below, backend = dispatcher.below_backend_select(keys)
    is_ours = _is_on and backend in BACKENDS and not dispatcher.has_zero_tensor(args)
    if is_ours and not (passing_by and _is_still_torchs(ours, args)):
        try:
            return ours(*args, **kwargs)
        except StandInError as error:
            if error.until and len(passing_by) < cache.MAX_CACHED:
                passing_by[_likeness(ours, args)] = error.until
        except NoKernelError as error:
            error.raise_if_strict()
    return op.redispatch(below, *args, **kwargs)


def _likeness(ours: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a key for the calls that would wait for the same kernels to be compiled."""
    tensors = [(x.shape, x.stride(), x.dtype) for x in args if isinstance(x, Tensor)]
    return ours, settings.current, settings.allows_tf32(), dispatcher.is_deterministic(), *tensors


def _is_still_torchs(ours: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call like this one found its kernels compiling, and they still are.

    Until they are ready, looking each call up in the cache would take longer than torch does.
    """
    job = passing_by.get(_likeness(ours, args))
    return job is not None and not job.done() and timing.is_possible()


def _overloads() -> list[tuple[str, str]]:
    return [
        (name, overload)
        for name in OPERATORS
        for overload in getattr(torch.ops.aten, name).overloads()
        if overload in OVERLOADS
    ]


@functools.cache
def _register() -> None:
    for name, overload in _overloads():
        op = getattr(getattr(torch.ops.aten, name), overload)
        _library.impl(op, partial(_kernel, op, OPERATORS[name]), "BackendSelect", with_keyset=True)


@functools.cache
def _register_the_runner() -> None:
    """Put the C++ runner's kernels in front of `_kernel`, to take the plainest warm calls."""
    for name, overload in _overloads():
        is_plain = name in RANKS and overload in ("default", "out")
        operation = native.number(dense(name)) if is_plain else -1
        native.module.register_aten(
            name, overload.removeprefix("default"), operation, "add" in name
        )


@dynamo.never_a_frame
def _linear(
    original: Callable[..., Tensor], keys: Any, x: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    """Run torch's `linear` so that a row's bits do not depend on the batch around it.

    For some strides of a batch, torch rounds the product before it adds the bias. It never does for
    a matrix, so the batch is flattened.
    """
    is_batch = x.layout == torch.strided and not x.is_nested and x.dim() > 2 and weight.dim() == 2
    if (
        _is_on
        and settings.current.batch_invariant
        and is_batch
        and bias is not None
        and math.prod(bias.shape[:-1]) == 1
    ):
        rows = original(keys, x.flatten(0, -2), weight, bias.reshape(bias.shape[-1:]))
        return rows.unflatten(0, x.shape[:-1])
    return original(keys, x, weight, bias)


@functools.cache
def _register_linear() -> None:
    """Register `_linear` above autograd, where torch would break `linear` up.

    Inference mode skips autograd, so it is registered below that too.
    """
    op = torch.ops.aten.linear.default

    @dynamo.never_a_frame
    def below(keys: Any, *args: Any) -> Tensor:
        return op.redispatch(dispatcher.below_backend_select(keys)[0], *args)

    originals = {
        f"Autograd{x}": torch.library.get_kernel(op, f"Autograd{x}").call_boxed for x in BACKENDS
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, original in (originals | {"BackendSelect": below}).items():
            _library.impl(op, partial(_linear, original), key, with_keyset=True)


def update() -> None:
    """Register what is needed, now that the switch, the options or the runner has changed."""
    with settings.lock:
        if not _has_been_on:
            return
        _register()
        if native.module:
            _register_the_runner()
            native.module.set_overriding(_is_on)
        # A kernel for `linear` costs every call of it some host time, so only invariance gets one.
        if _is_on and settings.current.batch_invariant:
            _register_linear()


@dynamo.never_a_frame
def switch(on: bool) -> None:
    """Turn our kernels on or off, in every thread."""
    global _is_on, _has_been_on
    _is_on, _has_been_on = on, True
    update()
    if on:
        native.expect_a_model()
