"""The descriptions of a case and of a suite. They are plain data, and do not import Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Shape = tuple[int, int, int]  # M, N and K: an M×K matrix times a K×N one.


@dataclass(frozen=True)
class Case:
    """One problem on which a suite compares its providers."""

    shape: Shape
    layout: str = "NN"  # A letter for each operand: N is row-major, T is column-major.
    batch: tuple[int, ...] = ()
    dtype: str = "bfloat16"
    # Cases of one dtype and mode share a mean. It may be a float32 precision or an fp8 scaling.
    mode: str | None = None
    variant: str = ""  # Tells apart cases of one shape, by their data or their epilogue.

    @property
    def label(self) -> str:
        """The text of the results' `case` column."""
        size = f"{self.shape[0]}³" if len(set(self.shape)) == 1 else "×".join(map(str, self.shape))
        size = f"{self.batch[0]} of {size}" if self.batch else size
        return " ".join(filter(None, [size, self.layout.replace("NN", ""), self.variant]))

    @property
    def number_format(self) -> str:
        """The text of the results' `dtype` column."""
        return f"{self.dtype} {self.mode}" if self.mode else self.dtype


def with_gradients(m: int, n: int, k: int) -> list[Case]:
    """Return a linear layer's forward product, input gradient and weight gradient."""
    return [Case((m, n, k), "NT"), Case((m, k, n), "NN"), Case((n, k, m), "TN")]


@dataclass(frozen=True)
class Suite:
    """A set of cases, with the way to measure them and the flags that may change them.

    Functions are given by name, as "module:function". Their modules import Triton, which must wait
    until the sweep has read its arguments and chosen between the GPU and the interpreter.
    """

    about: str
    shapes: Sequence[Shape | Case]  # A bare shape runs in each of `layouts`.
    small: Sequence[Shape | Case]  # These replace `shapes` in the interpreter.
    # It takes the suite and a `runner.Run`, and returns the `runner.Jobs` that measure the suite.
    jobs: str = "perf.suites.products:jobs"
    # If given, the suite starts with an empty tuning store, and this function is called on every
    # case, in a random order, before any is timed.
    first_call: str | None = None

    dtypes: tuple[str, ...] = ("bfloat16",)
    layouts: tuple[str, ...] = ("NN",)
    modes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Those of each dtype.
    typed: Sequence[Case] = ()  # More cases, each of which runs only in its own dtype and mode.
    gradients: bool = False  # A bare shape stands for a layer's three products.
    models: tuple[str, ...] = ()  # `programs` runs each of `tasks` on each of these.
    tasks: tuple[str, ...] = ()

    metric: str = "TFLOP/s"
    is_fixed: bool = False  # Neither --shape nor --dtype may change its cases.
    allowed_dtypes: tuple[str, ...] | None = None  # What --dtype may ask for. None allows any.
    # It calls `override()` in the sweep's own process, which slows torch's eager calls for good.
    runs_last: bool = False

    def cases(self) -> list[Case]:
        """Return every combination of a dtype, a mode, a shape and a layout."""
        return [
            replace(case, dtype=dtype, mode=mode or case.mode)
            for dtype in self.dtypes
            for mode in self.modes.get(dtype) or [None]
            for shape in dict.fromkeys(self.shapes)
            for case in self._expand(shape)
        ] + list(self.typed)

    def _expand(self, shape: Shape | Case) -> list[Case]:
        if isinstance(shape, Case):
            return [shape]
        return with_gradients(*shape) if self.gradients else [Case(shape, x) for x in self.layouts]
