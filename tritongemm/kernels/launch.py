"""A kernel launch, prepared once and repeated cheaply."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tritongemm.compat import compiler, launcher
from tritongemm.problem import Device, Extras, Operand, Problem, ceil_div


class View(NamedTuple):
    """An operand's layout, as a kernel receives it."""

    shape: tuple[int, ...]
    strides: tuple[int | None, ...]


def view(operand: Operand) -> View:
    return View(operand.shape, operand.strides)


class Launch:
    """A kernel on a 1-D grid, with all but its leading arguments fixed."""

    def __init__(
        self, kernel: Any, device: Device, blocks: int, *, warps: int, stages: int, **fixed: Any
    ) -> None:
        # Programmatic dependent launch overlaps a kernel's start with the end of the one before.
        fixed["PDL"] = pdl = device.arch >= 90 and not compiler.INTERPRETING
        self.kernel, self.device, self.blocks = kernel, device, blocks
        self.options = {"num_warps": warps, "num_stages": stages, "launch_pdl": pdl}
        # The fixed arguments must be the kernel's last.
        self.fixed = tuple(fixed[name] for name in kernel.arg_names[-len(fixed) :])

    def binary(self, args: tuple[Any, ...]) -> compiler.Binary:
        """`args` may hold meta tensors."""
        return compiler.specialise(self.kernel, args + self.fixed, self.device, **self.options)

    def load(self, args: tuple[Any, ...]) -> None:
        """Get ready for calls whose arguments have the types and alignment of `args`."""
        if not compiler.INTERPRETING:
            self.run = launcher.load(self.binary(args), self.blocks, args, self.fixed)

    def __call__(self, stream: int, args: tuple[Any, ...]) -> None:
        if compiler.INTERPRETING:
            with compiler.compiling():
                self.kernel[self.blocks,](*compiler.for_triton(args + self.fixed))
        else:
            self.run(stream, args)


def elementwise(
    kernel: Any,
    device: Device,
    source: Operand,
    target: Operand,
    tile: tuple[int, int] | None = None,
    **fixed: Any,
) -> Launch:
    """A launch with a block for each tile of each distinct matrix.

    Unless a tile is given, the blocks go along the target's rows in memory.
    """
    if target.column_major and not tile:
        source, target = source.transposed(), target.transposed()
    source, target = source.distinct(), target.distinct()
    rows, columns = tile or ((64, 64) if source.column_major else (8, 256))
    *_, m, n = target.shape
    return Launch(
        kernel,
        device,
        math.prod(source.shape[:-2]) * ceil_div(m, rows) * ceil_div(n, columns),
        warps=8 if rows * columns > 4096 else 4,
        stages=1,
        source_view=view(source),
        target_view=view(target),
        ROWS=rows,
        COLUMNS=columns,
        **fixed,
    )


Steps = list[tuple[Launch, tuple[Any, ...]]]

# Takes one call's (a, b, out, extras, alpha, beta), allocates any workspace, and lists the launches
# with their arguments. Only the tensors' addresses matter: the Problem has their layout.
Program = Callable[[Tensor, Tensor, Tensor, Extras[Tensor], float, float], Steps]


def run(program: Program, stream: int, args: tuple[Any, ...]) -> None:
    for launch, launch_args in program(*args):
        launch(stream, launch_args)


def example_steps(program: Program, problem: Problem) -> Steps:
    """The program's steps on meta tensors: all that compiling needs."""
    a, b, out = (x.empty("meta") for x in (problem.a, problem.b, problem.out))
    return program(a, b, out, problem.extras.map(lambda x: x.empty("meta")), 1.0, 1.0)
