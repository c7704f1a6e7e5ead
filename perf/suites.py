"""What is measured. Shapes are M×N×K: an M×K matrix times a K×N one."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Shape = tuple[int, int, int]

LLAMA = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]  # Llama-3-8B's (N, K).
QWEN = [(1152, 896), (4864, 896), (896, 4864)]  # Qwen2.5-0.5B's.
FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4")
WEIGHT_ROWS = (1, 4, 16, 32, 64, 128, 200, 400, 700, 1500, 4096)
GELU_LAYERS = [(8192, 3072, 768), (4096, 16384, 4096)]
SWIGLU_LAYERS = [(8192, 4864, 896), (4096, 14336, 4096), (16, 14336, 4096)]
RESIDUAL_LAYERS = [(8192, 768, 3072)]


@dataclass(frozen=True)
class Case:
    shape: Shape
    layout: str = "NN"  # For each operand: N is row-major, T is column-major.
    batch: tuple[int, ...] = ()
    dtype: str = "bfloat16"
    mode: str | None = None  # A float32 precision, an fp8 scaling, a layer's passes, or any group.
    family: str = "product"  # Or "epilogue", or one of those in layers.py.
    variant: str = ""

    @property
    def label(self) -> str:
        size = f"{self.shape[0]}³" if len(set(self.shape)) == 1 else "×".join(map(str, self.shape))
        size = f"{self.batch[0]} of {size}" if self.batch else size
        return " ".join(filter(None, [size, self.layout.replace("NN", ""), self.variant]))

    @property
    def number_format(self) -> str:
        return f"{self.dtype} {self.mode}" if self.mode else self.dtype


def layer(m: int, n: int, k: int) -> list[Case]:
    """A linear layer's forward product, input gradient and weight gradient."""
    return [Case((m, n, k), "NT"), Case((m, k, n), "NN"), Case((n, k, m), "TN")]


@dataclass(frozen=True)
class Suite:
    about: str
    shapes: Sequence[Shape | Case]  # A bare shape runs in each of `layouts`.
    small: Sequence[Shape | Case]  # For the interpreter.
    dtypes: tuple[str, ...] = ("bfloat16",)
    layouts: tuple[str, ...] = ("NN",)
    typed: Sequence[Case] = ()  # More cases, each of which runs only in its own dtype and mode.
    gradients: bool = False  # A bare shape is a layer, in place of `layouts`.
    modes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # By dtype.
    metric: str = "TFLOP/s"
    models: tuple[str, ...] = ()  # `programs` runs each of `tasks` on each of these.
    tasks: tuple[str, ...] = ()
    # It starts with an empty store, and runs all its cases in a random order before it times any.
    shuffles_first_calls: bool = False

    def cases(self) -> list[Case]:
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
        return layer(*shape) if self.gradients else [Case(shape, x) for x in self.layouts]


def cubes(*sizes: int) -> list[Shape]:
    return [(size, size, size) for size in sizes]


def fused(variant: str, *shapes: Shape) -> list[Case]:
    return [Case(shape, family="fused", variant=variant) for shape in shapes]


def written(shapes: Sequence[Shape], for_gelu: Sequence[Shape]) -> list[Case]:
    """The epilogues of epilogues.py. GELU has a mode, which keeps it out of the others' mean."""
    variants = "soft cap", "squared ReLU", "scales", "RBF"
    cases = [Case(shape, family="epilogue", variant=x) for x in variants for shape in shapes]
    return cases + [Case(x, family="epilogue", variant="GELU", mode="GELU") for x in for_gelu]


def quantized(*shapes: Shape) -> list[Case]:
    return [Case(shape, "NT", family="quantized") for shape in shapes]


def with_weights(
    format: str, n: int, k: int, rows: Sequence[int], experts: tuple[int, ...] = ()
) -> list[Case]:
    """The mode sorts them by their rows, into ranges that each have a mean of their own."""

    def mode(m: int) -> str:
        if experts:
            return f"{format} experts, {'≤256' if m <= 256 else 'many'} rows"
        ranges = {"≤16": 16, "17–128": 128, "129–2048": 2048, "many": math.inf}
        return f"{format}, {next(name for name, most in ranges.items() if m <= most)} rows"

    return [Case((m, n, k), "NT", experts, mode=mode(m), variant=format) for m in rows]


def experts(count: int, shape: Shape) -> list[Case]:
    """The forward product and both gradients. M counts the rows of all the experts."""
    return [
        Case(shape, layout, (count,), family="grouped", variant=filling)
        for filling in ("even", "uneven")
        for layout in ("NT", "NN", "TN")
    ]


def real_lengths(count: int) -> list[int]:
    """Seeded, and log-uniform from 129 to 4096 tokens."""
    draw, lengths = random.Random(0), set[int]()
    while len(lengths) < count:
        lengths.add(round(129 * (4096 / 129) ** draw.random()))
    return sorted(lengths)


def unseen(count: int) -> list[Case]:
    """Random shapes: 4 to 8192 rows, and N and K from 256 to 8192 in multiples of 16."""
    draw = random.Random(77)

    def size(smallest: int, multiple: int) -> int:
        return multiple * round(2 ** draw.uniform(smallest, 13) / multiple)

    return [
        Case((size(2, 1), size(8, 16), size(8, 16)), draw.choice(["NT", "NN"]))
        for _ in range(count)
    ]


def anything(count: int) -> list[Case]:
    """Seeded: M, N and K log-uniform up to 16384, a third in batches, any layout, within 2 GB."""
    draw, cases = random.Random(15), list[Case]()
    while len(cases) < count:
        m, n, k = (round(2 ** draw.uniform(0, 14)) for _ in range(3))
        batch = (round(2 ** draw.uniform(1, 12)),) if len(cases) % 3 == 0 else ()
        dtype, itemsize = draw.choice([("bfloat16", 2), ("float32", 4)])
        layout = draw.choice(["NN", "NT", "TN", "TT"])
        if math.prod(batch) * (m * k + k * n + m * n) * itemsize <= 2e9:
            cases.append(Case((m, n, k), layout, batch, dtype))
    return cases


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
        gradients=True,
    ),
    "decode": Suite(
        "A few tokens through Llama-3-8B's layers",
        [(m, n, k) for n, k in LLAMA for m in (1, 4, 16, 32, 48, 64, 96, 128)],
        small=[(1, 128, 512), (4, 64, 4096), (16, 128, 512)],
        layouts=("NT",),
        metric="GB/s",
    ),
    "prefill": Suite(
        "Prompts of any length through Llama-3-8B's and Qwen2.5-0.5B's layers",
        [(m, n, k) for n, k in LLAMA + QWEN for m in real_lengths(40)],
        small=[(m, 32, 64) for m in (131, 150)],
        layouts=("NT",),
        shuffles_first_calls=True,
    ),
    "host": Suite(
        "Eager calls back to back, in wall time: direct, through override(), and after it",
        [*cubes(64, 256, 512, 1024), (1, 4096, 4096), (16, 4096, 4096)],
        small=[(64, 64, 64), (1, 128, 128)],
        metric="calls/ms",
    ),
    "deep": Suite(
        "Few tiles and a long K",
        [(64, 64, 65536), (128, 128, 16384), (256, 256, 32768), (32, 1024, 16384)],
        small=[(32, 32, 4096)],
        layouts=("NT", "TN"),
    ),
    "unaligned": Suite(
        "Sizes that are no multiple of 8, and GPT-2's head with its gradients",
        [(4095, 4097, 4099), (1023, 1025, 1027), (9477, 1152, 588), *layer(4096, 50257, 768)],
        small=[(127, 129, 131)],
    ),
    "batched": Suite(
        "Batches, against torch.bmm",
        [
            Case((1024, 1024, 64), "NT", batch=(96,)),
            Case((1024, 64, 1024), batch=(96,)),
            Case((512, 512, 512), batch=(32,)),
            Case((32, 32, 32), batch=(4096,)),
        ],
        small=[Case((32, 32, 32), batch=(4,))],
    ),
    "fp32": Suite(
        "float32 in each precision; torch has TF32 on only against tf32",
        [*cubes(1024), (1024, 512, 2048), *cubes(2000, 2048, 4096, 8192)],
        small=cubes(64),
        dtypes=("float32",),
        layouts=("NN", "NT"),
        modes={"float32": ("bf16x6", "fp16x3", "ieee", "tf32")},
        typed=[
            Case((4096, 4096, 4096), dtype="float32", mode="hard data", variant=x)
            for x in ("softmax", "RBF", "tiny", "−∞")
        ],
    ),
    "thin": Suite(
        "Products that are bound by memory",
        [
            (1, 1, 2**24),
            (2**23, 3, 3),
            Case((3, 3, 2**22), "TN"),
            (8192, 1, 8192),
            (8192, 8192, 1),
            *(Case((m, 14336, 4096), layout) for m in (1, 8) for layout in ("NT", "NN")),
            *(Case(shape, batch=(2**20,)) for shape in ((3, 3, 3), (4, 4, 4), (3, 1, 3))),
            Case((1, 1, 128), batch=(2**18,)),
            Case((16, 16, 16), batch=(2**17,)),
            Case((1, 4096, 128), "NT", batch=(256,)),
            Case((4096, 1, 4096), batch=(1024,), variant="one a"),
            Case((16, 768, 768), "NT", batch=(512,), variant="sliced, one b"),
        ],
        small=[
            (1, 1, 4096),
            Case((24, 1, 24), batch=(8,), variant="one a"),
            Case((4, 24, 24), "NT", batch=(8,), variant="sliced, one b"),
        ],
        dtypes=("float32", "bfloat16"),
        typed=[Case((1, 1, 2**24), dtype="float64"), Case((32, 32, 10**6), "TN", dtype="float64")],
        metric="GB/s",
    ),
    "random": Suite(
        "Any shape, layout and batch, with tuning off", [], small=[(5, 33, 70)], typed=anything(200)
    ),
    "symmetric": Suite(
        "x @ x.T (NT) and x.T @ x (TN)",
        [
            Case((size, size, k), layout, variant="symmetric")
            for size in (2048, 4096, 8192)
            for k in (4096, 14336)
            for layout in ("NT", "TN")
        ],
        small=[Case((64, 64, 32), "NT", variant="symmetric")],
        dtypes=("bfloat16", "float32"),
    ),
    "complex": Suite("complex64", cubes(1024, 2048, 4096), small=cubes(32), dtypes=("complex64",)),
    "fp64": Suite("float64", cubes(1024, 2048, 4096), small=cubes(64), dtypes=("float64",)),
    "untuned": Suite(
        "Random shapes with tuning off, against tuning on", unseen(30), small=cubes(64)
    ),
    "fused": Suite(
        "Linear layers with their epilogues",
        fused("GELU", *GELU_LAYERS)
        + fused("SwiGLU", *SWIGLU_LAYERS)
        + fused("residual", *RESIDUAL_LAYERS),
        small=[x for name in ("GELU", "SwiGLU", "residual") for x in fused(name, (32, 64, 48))],
        modes={"bfloat16": ("forward", "with backward")},
    ),
    "epilogues": Suite(
        "Written epilogues, and a written bias and GELU against the built-in one",
        written(GELU_LAYERS + SWIGLU_LAYERS + RESIDUAL_LAYERS, for_gelu=GELU_LAYERS),
        small=written([(32, 64, 48)], for_gelu=[(32, 64, 48)]),
    ),
    "quantized": Suite(
        "fp8 against torch._scaled_mm, and int8 against torch._int_mm",
        quantized(*cubes(4096, 8192), *((m, n, k) for m in (32, 4096) for n, k in LLAMA)),
        small=quantized((32, 128, 256)),
        dtypes=("fp8", "int8"),
        modes={"fp8": ("tensor fast", "rows fast", "tensor", "rows", "blocks")},
    ),
    "weights": Suite(
        "Quantised weights, against bf16 torch",
        [
            *(
                case
                for name in (*FORMATS, "fp8 activations")
                for n, k in LLAMA
                for case in with_weights(name, n, k, rows=WEIGHT_ROWS)
            ),
            *with_weights("mxfp4", 5760, 2880, rows=(4, 256, 16384), experts=(32,)),
        ],
        small=[
            *with_weights("int4", 256, 128, rows=(1,)),  # Humming needs whole tiles.
            *with_weights("fp8 activations", 32, 128, rows=(32,)),
            *with_weights("mxfp4", 32, 64, rows=(8,), experts=(5,)),
        ],
        shuffles_first_calls=True,
    ),
    "grouped": Suite(
        "Experts: forward (NT), input gradient (NN), weight gradient (TN)",
        experts(8, (16384, 14336, 4096)) + experts(64, (16384, 1408, 2048)),
        small=experts(3, (96, 32, 48)),
    ),
    "loss": Suite(
        "An output head with its loss, forward and backward: tokens × vocabulary × width",
        [(8192, 151936, 896), (8192, 128256, 4096), (8192, 50257, 768)],
        small=[(16, 300, 32)],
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
    "programs": Suite(
        "generate() and training steps in new processes, with override() or accelerate()",
        [],
        small=[],
        metric="requests/s",
        models=("llama", "qwen", "llama-8b"),
        tasks=("generate", "train", "lora", "accelerate-generate", "accelerate-train"),
    ),
}
# These have shapes and dtypes of their own.
FIXED = ("fused", "epilogues", "quantized", "weights", "grouped", "models", "programs")
DEFAULT = ("square", "train", "decode", "prefill", "host")
CUSTOM = Suite("The shapes given, row-major", [], small=[])
