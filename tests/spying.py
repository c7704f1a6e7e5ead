"""Seeing which of our kernels run."""

from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.runtime.launching.runner import LoadedProgram


def record_launches(setattr=setattr):
    """A list that gets the name of each kernel as it is launched."""
    names = []
    for runner in InterpretedProgram, LoadedProgram:

        def record(program, *args, run=runner.__call__):
            run(program, *args)
            names.extend(name.removeprefix("tritongemm_") for name in program.names)

        setattr(runner, "__call__", record)
    return names
