"""Triton's interpreter, which runs kernels on the CPU, and what it lacks."""

import contextlib
import dataclasses
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as _libdevice

INTERPRETING: bool = triton.knobs.runtime.interpret
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))

_lock = threading.RLock()  # The interpreter keeps the running block's id in a global.


def run(function: Any, blocks: int, arguments: dict[str, Any]) -> None:
    """Launch a Triton function in the interpreter, and wait for it to end."""
    with _lock, warnings.catch_warnings(), _patching_once():
        warnings.filterwarnings("ignore", "tl.make_block_ptr is deprecated")
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # From NumPy.
        function[blocks,](**arguments)


@contextlib.contextmanager
def _patching_once() -> Iterator[None]:
    """Within one launch, have the interpreter patch each module of Triton's language only once.

    Left alone, it patches them again on every call of a jitted helper, which is half of its time.
    """
    from triton.runtime import interpreter

    patch = interpreter._patch_lang
    scopes: dict[frozenset[Any], Any] = {}

    def patch_once(function: Any) -> Any:
        modules = _language_modules(function)
        if modules not in scopes:
            scope = patch(function)
            if not scopes:  # This is the launch's own scope, which Triton undoes at its end.
                _skip_needless_work(scope)
                _mend_masks(scope)
            # Triton 3.6 reads a loop's bound with `int(array)`, which NumPy 2.4 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            scopes[modules] = scope
        return scopes[modules]

    interpreter._patch_lang = patch_once
    try:
        yield
    finally:
        interpreter._patch_lang = patch


@lru_cache(1024)  # More than one program has Triton functions.
def _language_modules(function: Any) -> frozenset[Any]:
    return frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)


def _mend_masks(scope: Any) -> None:
    """The interpreter broadcasts a comparison of scalars as integers, which 3.9 then refuses."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    load = builder.create_masked_load

    def masked_load(pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        mask = interpreter.TensorHandle(numpy.asarray(mask.data, bool), tl.int1)
        return load(pointers, mask, *args, **kwargs)

    scope.set_attr(builder, "create_masked_load", masked_load)


def _skip_needless_work(scope: Any) -> None:
    """Spare the interpreter the work that changes no value, until `scope` is undone."""
    from triton.runtime import interpreter

    # It would test each integer operation for overflow, and then drop the answer unless debugging.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    scope.set_attr(builder, "options", options)

    # It would build a table of all dtypes for each look-up.
    look_up, numpy_dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype: Any) -> Any:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = look_up(dtype)
        return numpy_dtypes[dtype.name]

    scope.set_attr(interpreter, "_get_np_dtype", numpy_dtype)

    # It would check a shape and derive its attributes again for each new type and each new tensor.
    make_type, types = tl.block_type.__init__, {}
    make_tensor, tensors = tl.tensor.__init__, {}

    def initialise_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *map(operator.index, shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def initialise_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    scope.set_attr(tl.block_type, "__init__", initialise_type)
    scope.set_attr(tl.tensor, "__init__", initialise_tensor)


def _tile(values: torch.Tensor, dtype: Any) -> Any:
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(values.numpy(), dtype.scalar), dtype)


def _values(x: Any) -> torch.Tensor:
    return torch.from_numpy(numpy.array(x.handle.data))


def _in_torch(name: str, *tiles: Any) -> Any:
    tiles = tl.broadcast(*tiles) if len(tiles) == 2 else tiles
    return _tile(getattr(torch, name)(*map(_values, tiles)), tiles[0].type)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_in_torch, "round" if name == "rint" else name)


libdevice: Any = _Libdevice() if INTERPRETING else _libdevice


def _cast_to_fp8(x: Any, dtype: Any) -> Any:
    """As a GPU does: to nearest even, and to the largest value from beyond it."""
    fp8 = torch.float8_e5m2 if dtype == tl.float8e5 else torch.float8_e4m3fn
    largest = torch.finfo(fp8).max
    bits = _values(x).clamp(-largest, largest).to(fp8).view(torch.uint8)
    return _tile(bits, tl.block_type(dtype, x.shape) if x.shape else dtype)


# The compiler refuses a kernel that names a Python function, even in a branch that it skips.
cast_to_fp8: Any = _cast_to_fp8 if INTERPRETING else None
