"""Runs a program that is not a `Problem`'s: its kernels have one config, and nothing to tune."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import devices, settings
from tritongemm.runtime.call import NoKernelError, StandInError
from tritongemm.runtime.compiling import binaries
from tritongemm.runtime.launching import linking
from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.runtime.launching.runner import LoadedProgram
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Program
from tritongemm.tuning import timing
from tritongemm.tuning.scratch import Runnable

MAX_CACHED = 1024  # Each number of tokens has a few. A miss compiles nothing, and only links.


class Fixed(NamedTuple):
    name: str  # The public function, for messages.
    # From a device, and by keyword the tensors' layouts and the constants. None stays None.
    describe: Callable[..., Program]

    def __call__(
        self, tensors: Mapping[str, Tensor | None], numbers: Sequence[float] = (), **constants: Any
    ) -> None:
        """Or raise NoKernelError, before any launch. The first and the last tensor are not None."""
        values: list[Any] = list(tensors.values())
        if reason := devices.why_unsupported(values[0].device):
            raise NoKernelError(f"{self.name}: no kernel for {reason}")
        layouts = [None if x is None else Layout.of(x, i) for i, x in enumerate(values)]
        arguments = *zip(tensors, layouts, strict=True), *constants.items()
        device = devices.describe(values[0].device)
        with devices.selected(device):
            _loaded(self.describe, device, arguments)(values, numbers)


@functools.lru_cache(MAX_CACHED)
def _loaded(describe: Callable[..., Program], device: Device, arguments: Any) -> Runnable:
    program = describe(device, **dict(arguments))
    if INTERPRETING:
        return InterpretedProgram(program)
    specialisations = [binaries.specialise(launch, device.arch) for launch in program]
    keys = list(map(binaries.key, specialisations))
    wanted = dict(zip(keys, specialisations, strict=True))
    if not _waits() and not all(map(binaries.find, keys)):
        binaries.start_compiling(wanted)
        raise StandInError
    binaries.compile_all(wanted)
    functions = [binaries.function(key, device) for key in keys]
    return LoadedProgram(linking.link(program, functions, device))


def _waits() -> bool:
    """As a product would: a graph keeps what it captured, so a capture always waits."""
    is_deterministic = dispatcher.is_deterministic()
    mode = settings.Mode(settings.current, allows_tf32=False, is_deterministic=is_deterministic)
    return mode.waits or not timing.is_possible()
