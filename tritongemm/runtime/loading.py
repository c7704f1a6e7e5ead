"""Turns configs into programs that are ready to run on the current GPU."""

import functools
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Self

from tritongemm import rewrites
from tritongemm.compat.compiler import Specialisation
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime.compiling import binaries
from tritongemm.runtime.launching import driver, linking
from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.runtime.launching.runner import LoadedProgram
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Program, Runnable
from tritongemm.tuning import store
from tritongemm.tuning.cost import estimates

log = logging.getLogger("tritongemm")

_thread = threading.local()
# The configs that have been loaded for each family. The inner dictionaries are ordered sets.
_used: dict[str, dict[Config, None]] = {}


class Unloaded(NamedTuple):
    """A program, with the key and the specialisation of each launch's binary."""

    program: Program
    binaries: list[tuple[str, Specialisation]]

    @classmethod
    def of(cls, program: Program, device: Device) -> Self:
        wanted = [binaries.specialise(launch, device.arch) for launch in program]
        return cls(program, [(binaries.key(x), x) for x in wanted])

    def load(self, device: Device) -> LoadedProgram:
        """Put the binaries on the GPU, and link the program. They must have been compiled."""
        functions = [binaries.function(name, device) for name, _ in self.binaries]
        return LoadedProgram(linking.link(self.program, functions, device))


@functools.lru_cache(16)  # A config is often asked about just before it is loaded.
def _program(problem: Problem, config: Config) -> Unloaded:
    return Unloaded.of(rewrites.program(problem, config, estimates.for_strip), problem.device)


def specialisations(problem: Problem, config: Config) -> dict[str, Specialisation]:
    """Return what has to be compiled for a config, by the key of each binary."""
    return dict(_program(problem, config).binaries)


def is_compiled(problem: Problem, config: Config) -> bool:
    return INTERPRETING or all(map(binaries.find, specialisations(problem, config)))


def start_compiling(problem: Problem, configs: list[Config]) -> list[Future[Any]]:
    """Have the workers compile the binaries that these configs lack, and return their jobs."""
    wanted = [specialisations(problem, config) for config in ([] if INTERPRETING else configs)]
    return [job for each in wanted for job in binaries.start_compiling(each)]


def used_for_family(problem: Problem) -> list[Config]:
    """Return the configs that were loaded for similar problems, and so are probably compiled."""
    return list(_used.get(store.family(problem), ()))


def seconds_compiling() -> float:
    """Return how long this thread has waited for the compiler so far."""
    return getattr(_thread, "seconds", 0.0)


def load(problem: Problem, configs: list[Config]) -> dict[Config, Runnable]:
    """Compile and load the configs, leaving out any whose binaries do not fit on the GPU."""
    if INTERPRETING:
        programs = {
            config: rewrites.program(problem, config, estimates.for_strip) for config in configs
        }
        return {config: InterpretedProgram(program) for config, program in programs.items()}
    wanted, start = {config: _program(problem, config) for config in configs}, time.perf_counter()
    binaries.compile_all({name: x for each in wanted.values() for name, x in each.binaries})
    _thread.seconds = seconds_compiling() + time.perf_counter() - start
    loaded: dict[Config, Runnable] = {}
    for config, unloaded in wanted.items():
        try:
            loaded[config] = unloaded.load(problem.device)
        except driver.DoesNotFitError as error:
            log.debug("%s: skipping [%s]: %s", problem, config, error)
    unpeeled = (replace(config, peel=False) if config.peel else config for config in loaded)
    _used.setdefault(store.family(problem), {}).update(dict.fromkeys(unpeeled))
    return loaded
