"""From configs to programs that are ready to run on the current GPU."""

import logging

from tritongemm import rewrites
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import binaries, driver, linking
from tritongemm.runtime.interpreted import InterpretedProgram
from tritongemm.runtime.runner import LoadedProgram
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import cost
from tritongemm.tuning.scratch import Runnable

log = logging.getLogger("tritongemm")


def load(problem: Problem, configs: list[Config]) -> dict[Config, Runnable]:
    """Leaves out those that need more of the GPU than was estimated."""
    programs = {config: rewrites.program(problem, config, cost.for_strip) for config in configs}
    if INTERPRETING:
        return {config: InterpretedProgram(program) for config, program in programs.items()}
    device = problem.device
    wanted = {c: [binaries.specialise(x, device.arch) for x in programs[c]] for c in configs}
    binaries.compile_all([x for each in wanted.values() for x in each])
    loaded: dict[Config, Runnable] = {}
    for config, program in programs.items():
        try:
            functions = [binaries.function(x, device) for x in wanted[config]]
        except driver.DoesNotFitError as error:
            log.debug("%s: skipping [%s]: %s", problem, config, error)
        else:
            loaded[config] = LoadedProgram(linking.link(program, functions, device))
    return loaded
