"""What is measured. Shapes are M×N×K: an M×K matrix times a K×N one."""

from dataclasses import dataclass

Shape = tuple[int, int, int]

LLAMA = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]  # Llama-3-8B's (N, K).


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtype: str
    layout: str  # For each operand: N is row-major, T is column-major.

    @property
    def label(self) -> str:
        size = f"{self.shape[0]}³" if len(set(self.shape)) == 1 else "×".join(map(str, self.shape))
        return size if self.layout == "NN" else f"{size} {self.layout}"


@dataclass(frozen=True)
class Suite:
    about: str
    shapes: list[Shape]
    small: list[Shape]  # For the interpreter.
    dtypes: tuple[str, ...] = ("bfloat16",)
    layout: str = "NN"
    gradients: bool = False  # Also the two products of the backward pass.
    metric: str = "TFLOP/s"
    eager: bool = False  # Wall time of calls back to back, not graph replays.

    def cases(self) -> list[Case]:
        cases = []
        for dtype in self.dtypes:
            for m, n, k in self.shapes:
                cases.append(Case((m, n, k), dtype, self.layout))
                if self.gradients:
                    cases += [Case((m, k, n), dtype, "NN"), Case((n, k, m), dtype, "TN")]
        return cases


def cubes(*sizes: int) -> list[Shape]:
    return [(size, size, size) for size in sizes]


SUITES = {
    "square": Suite(
        "Square, row-major",
        cubes(256, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 8192),
        small=cubes(32, 64, 128),
        dtypes=("bfloat16", "float16"),
    ),
    "train": Suite(
        "Transformer layers: forward (NT), input gradient (NN), weight gradient (TN)",
        [*((4096, n, k) for n, k in LLAMA), (8192, 3072, 768), (8192, 768, 3072)],
        small=[(128, 96, 64), (128, 64, 192)],
        layout="NT",
        gradients=True,
    ),
    "decode": Suite(
        "A few tokens through Llama-3-8B's layers",
        [(m, n, k) for n, k in LLAMA for m in (1, 4, 16, 32, 64, 128)],
        small=[(m, 128, 512) for m in (1, 4, 16)],
        layout="NT",
        metric="GB/s",
    ),
    "host": Suite(
        "Eager calls back to back, in wall time",
        [*cubes(64, 256, 512, 1024), (1, 4096, 4096), (16, 4096, 4096)],
        small=[(64, 64, 64), (1, 128, 128)],
        metric="calls/ms",
        eager=True,
    ),
    "ladder": Suite(
        "The CUDA C rungs beside the CPU and the libraries",
        [*cubes(128, 256, 512, 1024), (1024, 512, 2048), *cubes(2000, 2048, 4096)],
        small=cubes(16, 32, 64),
        dtypes=("float32", "float16"),
        metric="GFLOP/s",
    ),
    "transfers": Suite(
        "The ladder from host to host, with allocation and copies",
        cubes(32, 64, 128, 256, 512, 1024, 2048, 4096),
        small=[],
        dtypes=("float32",),
        metric="GFLOP/s",
    ),
    "models": Suite(
        "GPT-2 training, and Llama prefill and decode, with and without override()",
        [],
        small=[],
        metric="steps/s",
    ),
}
DEFAULT = ("square", "train", "decode", "host")
CUSTOM = Suite("The shapes given, row-major", [], small=[])
