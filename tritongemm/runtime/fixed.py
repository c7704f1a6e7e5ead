"""Calls of the kernels that multiply nothing. Each has one config, so nothing is tuned."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import loading
from tritongemm.runtime.call import Call, Result, StandInError
from tritongemm.runtime.compiling import binaries
from tritongemm.runtime.executable import Executable
from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.spec.device import Device
from tritongemm.spec.program import Program, Runnable
from tritongemm.tuning import timing


class Fixed(NamedTuple):
    """The operation of a program that writes into the call's own tensors."""

    name: str  # The public function that error messages name.
    # It makes the program from a device, and takes the layouts and the constants by keyword.
    describe: Callable[..., Program]
    names: tuple[str, ...] = ()  # The keyword of each of the call's tensors.
    constants: tuple[tuple[str, Any], ...] = ()

    def call(
        self, tensors: Mapping[str, Tensor | None], numbers: Sequence[float] = (), **constants: Any
    ) -> Call:
        """Return a call on these tensors, of which the first two must not be None."""
        operation = type(self)(self.name, self.describe, tuple(tensors), tuple(constants.items()))
        return Call(operation, tuple(tensors.values()), tuple(numbers))

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        """Describe one empty result, since a runner returns none only for a call that it missed."""
        return [Result((0,), torch.uint8)]

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        named = dict(zip(self.names, layouts, strict=False))
        return self.describe(device, **named, **dict(self.constants))


class Untuned(Executable):
    """The executable of an operation that has a `program` method in place of a `problem`."""

    _loaded: Runnable | None = None

    @property
    def program(self) -> Runnable | None:
        return self._loaded

    def _run(self, call: Call, out: Tensor | None) -> list[Tensor]:
        program = self._loaded = self._loaded or self._load(call)
        results = self._allocate(out)
        program([*call.tensors, *results], call.numbers)
        return results

    def _start_compiling(self, call: Call) -> list[Future[Any]]:
        if INTERPRETING:
            return []
        unloaded = loading.Unloaded.of(self._described(call), self.gpu)
        return binaries.start_compiling(dict(unloaded.binaries))

    def _load(self, call: Call) -> Runnable:
        if INTERPRETING:
            return InterpretedProgram(self._described(call))
        unloaded = loading.Unloaded.of(self._described(call), self.gpu)
        wanted = dict(unloaded.binaries)
        # A graph keeps what it captured, so a capture always waits.
        if not self.mode.waits and timing.is_possible() and binaries.start_compiling(wanted):
            raise StandInError
        binaries.compile_all(wanted)
        return unloaded.load(self.gpu)

    def _described(self, call: Call) -> Program:
        return call.operation.program(self.gpu, call.layouts(self.results))
