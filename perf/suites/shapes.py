"""The sizes of real layers, and the functions that build the catalog's longer lists of cases."""

import math
import random
from collections.abc import Sequence

from perf.measuring.cases import Case, Shape

LLAMA = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]  # Llama-3-8B's (N, K).
QWEN = [(1152, 896), (4864, 896), (896, 4864)]  # Qwen2.5-0.5B's (N, K).
FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4")
WEIGHT_ROWS = (1, 4, 16, 32, 64, 128, 200, 400, 700, 1500, 4096)
GELU_LAYERS = [(8192, 3072, 768), (4096, 16384, 4096)]
SWIGLU_LAYERS = [(8192, 4864, 896), (4096, 14336, 4096), (16, 14336, 4096)]
RESIDUAL_LAYERS = [(8192, 768, 3072)]
# The output heads of Qwen2.5-0.5B, Llama-3-8B and GPT-2, as tokens × vocabulary × width.
HEADS = [(8192, 151936, 896), (8192, 128256, 4096), (8192, 50257, 768)]


def cubes(*sizes: int) -> list[Shape]:
    return [(size, size, size) for size in sizes]


def fused(variant: str, *shapes: Shape) -> list[Case]:
    return [Case(shape, variant=variant) for shape in shapes]


def written(*shapes: Shape) -> list[Case]:
    """Return the cases of `epilogues` whose inputs are vectors. They share one mean."""
    variants = "soft cap", "squared ReLU", "scales", "RBF"
    return [Case(shape, variant=x) for x in variants for shape in shapes]


def written_apart(variant: str, *shapes: Shape) -> list[Case]:
    """Return cases of `epilogues` with a mode, which gives them a mean of their own."""
    return [Case(shape, variant=variant, mode=variant) for shape in shapes]


def reduced(mode: str, *shapes: Shape) -> list[Case]:
    """Return cases of `reductions`, whose mode names what is computed from the product."""
    return [Case(shape, "NT", mode=mode) for shape in shapes]


def quantized(*shapes: Shape) -> list[Case]:
    return [Case(shape, "NT") for shape in shapes]


def with_weights(
    format: str, n: int, k: int, rows: Sequence[int], experts: tuple[int, ...] = ()
) -> list[Case]:
    """Return the cases of one quantised weight. Each range of rows has a mode, and so a mean."""

    def mode(m: int) -> str:
        if experts:
            return f"{format} experts, {'≤256' if m <= 256 else 'many'} rows"
        ranges = {"≤16": 16, "17–128": 128, "129–2048": 2048, "many": math.inf}
        return f"{format}, {next(name for name, most in ranges.items() if m <= most)} rows"

    return [Case((m, n, k), "NT", experts, mode=mode(m), variant=format) for m in rows]


def experts(count: int, shape: Shape) -> list[Case]:
    """Return a grouped product and both its gradients. M counts the rows of all the experts."""
    return [
        Case(shape, layout, (count,), variant=filling)
        for filling in ("even", "uneven")
        for layout in ("NT", "NN", "TN")
    ]


# The (inner width, width) of Qwen3-30B-A3B, Mixtral 8×7B and gpt-oss-20b, by number of experts.
MIXTURES = {128: (768, 2048), 8: (14336, 4096), 32: (2880, 2880)}
CHOICES = {128: 8, 8: 2, 32: 4, 2: 2}  # The experts that each token takes, by the same number.


def mixtures(many: int, few: tuple[int, ...]) -> list[Case]:
    """Return layers of experts with `many` tokens in training, and with a `few` in decoding."""
    kinds = [(many, x, y) for x in ("forward", "with backward") for y in ("even", "uneven")]
    decoding = "decoding", "decoding int4", "decoding mxfp4"
    kinds += [(tokens, mode, "even") for tokens in few for mode in decoding]
    return [
        Case((tokens, *widths), batch=(experts,), mode=mode, variant=routing)
        for experts, widths in MIXTURES.items()
        for tokens, mode, routing in kinds
    ]


def real_lengths(count: int) -> list[int]:
    """Draw lengths of prompts, log-uniform from 129 to 4096 tokens and the same in every run."""
    draw, lengths = random.Random(0), set[int]()
    while len(lengths) < count:
        lengths.add(round(129 * (4096 / 129) ** draw.random()))
    return sorted(lengths)


def unseen(count: int) -> list[Case]:
    """Draw seeded layers: 4 to 8192 rows, and N and K from 256 to 8192 in multiples of 16."""
    draw = random.Random(77)

    def size(smallest: int, multiple: int) -> int:
        return multiple * round(2 ** draw.uniform(smallest, 13) / multiple)

    return [
        Case((size(2, 1), size(8, 16), size(8, 16)), draw.choice(["NT", "NN"]))
        for _ in range(count)
    ]


def anything(count: int) -> list[Case]:
    """Draw seeded products of any layout, with sides log-uniform up to 16384 and within 2 GB.

    A third of them are batches.
    """
    draw, cases = random.Random(15), list[Case]()
    while len(cases) < count:
        m, n, k = (round(2 ** draw.uniform(0, 14)) for _ in range(3))
        batch = (round(2 ** draw.uniform(1, 12)),) if len(cases) % 3 == 0 else ()
        dtype, itemsize = draw.choice([("bfloat16", 2), ("float32", 4)])
        layout = draw.choice(["NN", "NT", "TN", "TT"])
        if math.prod(batch) * (m * k + k * n + m * n) * itemsize <= 2e9:
            cases.append(Case((m, n, k), layout, batch, dtype))
    return cases
