"""`override()`: our kernels in place of cuBLAS, under torch's own operators."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from tritongemm.compat import modules
from tritongemm.models.override import aten
from tritongemm.runtime import settings

F = TypeVar("F", bound=Callable[..., Any])

_active: set["Override"] = set()


class Override:
    """An override is active from its creation until `undo()`, or the end of its `with` block."""

    def __init__(self, **options: Any) -> None:
        self._options, self._held = options, contextlib.ExitStack()
        self.__enter__()

    def undo(self) -> None:
        """End this override. torch's kernels return once all have been ended, in any order."""
        with settings.lock:
            _active.discard(self)
            aten.switch(on=bool(_active))
            self._held.close()

    def __enter__(self) -> Self:
        with settings.lock:
            if self not in _active:
                self._held.enter_context(settings.options(**self._options))
                _active.add(self)
                aten.switch(on=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __call__(self, function: F) -> F:
        """Decorate a function, so that the override is active while it runs, and only then."""
        self.undo()
        if (
            not callable(function)
            or inspect.isclass(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise TypeError(f"override: cannot decorate {function!r}; use a with block inside it")

        active = functools.partial(Override, **self._options)
        if not inspect.iscoroutinefunction(function):
            return modules.in_context(active, function)

        @functools.wraps(function)
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with active():
                return await function(*args, **kwargs)

        return cast(F, coroutine)


def override(**options: Any) -> Override:
    """Send torch's `mm`, `addmm`, `bmm`, `baddbmm` and `grouped_mm` on CUDA to our kernels.

    In every thread, that covers `@`, `torch.matmul`, `nn.Linear`, their gradients, and compiled
    code. Use it as a context manager or a decorator, or keep the result and call `.undo()`.
    The `options`, which are those of `options()`, hold while it is active.
    """
    return Override(**options)
