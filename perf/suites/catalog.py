"""The list of suites. A new suite is one entry here, which names the function that measures it.

Shapes are M×N×K: an M×K matrix times a K×N one. The sweep reads this list before Triton may be
imported, so this module imports no suite's code.
"""

from dataclasses import replace

from perf.measuring.cases import Case, Suite, with_gradients
from perf.suites import shapes
from perf.suites.shapes import HEADS, LLAMA, QWEN, cubes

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
        [(m, n, k) for n, k in LLAMA + QWEN for m in shapes.real_lengths(40)],
        small=[(m, 32, 64) for m in (131, 150)],
        layouts=("NT",),
        first_call="perf.suites.products:first_call",
    ),
    "host": Suite(
        "Eager calls back to back, in wall time: direct, through override(), and after it",
        [*cubes(64, 256, 512, 1024), (1, 4096, 4096), (16, 4096, 4096)],
        small=[(64, 64, 64), (1, 128, 128)],
        metric="calls/ms",
        jobs="perf.suites.host:jobs",
    ),
    "deep": Suite(
        "Few tiles and a long K",
        [(64, 64, 65536), (128, 128, 16384), (256, 256, 32768), (32, 1024, 16384)],
        small=[(32, 32, 4096)],
        layouts=("NT", "TN"),
    ),
    "unaligned": Suite(
        "Sizes that are no multiple of 8, and GPT-2's head with its gradients",
        [
            (4095, 4097, 4099),
            (1023, 1025, 1027),
            (9477, 1152, 588),
            *with_gradients(4096, 50257, 768),
        ],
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
        "Any shape, layout and batch, with tuning off",
        [],
        small=[(5, 33, 70)],
        typed=shapes.anything(200),
        jobs="perf.suites.products:random_jobs",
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
        "Random shapes with tuning off, against tuning on",
        shapes.unseen(30),
        small=cubes(64),
        jobs="perf.suites.products:untuned_jobs",
    ),
    "fused": Suite(
        "Linear layers with their epilogues",
        shapes.fused("GELU", *shapes.GELU_LAYERS)
        + shapes.fused("SwiGLU", *shapes.SWIGLU_LAYERS)
        + shapes.fused("residual", *shapes.RESIDUAL_LAYERS),
        small=[
            x for name in ("GELU", "SwiGLU", "residual") for x in shapes.fused(name, (32, 64, 48))
        ],
        modes={"bfloat16": ("forward", "with backward")},
        jobs="perf.suites.layers:fused_jobs",
        is_fixed=True,
    ),
    "epilogues": Suite(
        "Written epilogues, and a written bias and GELU against the built-in one",
        [
            *shapes.written(*shapes.GELU_LAYERS, *shapes.SWIGLU_LAYERS, *shapes.RESIDUAL_LAYERS),
            *shapes.written_apart("GELU", *shapes.GELU_LAYERS),
            *shapes.written_apart(
                "SwiGLU's derivative", (8192, 4864, 896), (8192, 8192, 2048), (4096, 14336, 4096)
            ),
            *shapes.written_apart("residual", (8192, 768, 3072), (8192, 4096, 4096)),
        ],
        small=[
            *shapes.written((32, 64, 48)),
            *shapes.written_apart("GELU", (32, 64, 48)),
            *shapes.written_apart("SwiGLU's derivative", (32, 64, 48)),
            *shapes.written_apart("residual", (32, 64, 48)),
        ],
        jobs="perf.suites.epilogues:jobs",
        is_fixed=True,
    ),
    "quantized": Suite(
        "fp8 against torch._scaled_mm, and int8 against torch._int_mm",
        shapes.quantized(*cubes(4096, 8192), *((m, n, k) for m in (32, 4096) for n, k in LLAMA)),
        small=shapes.quantized((32, 128, 256)),
        dtypes=("fp8", "int8"),
        modes={"fp8": ("tensor fast", "rows fast", "tensor", "rows", "blocks")},
        jobs="perf.suites.layers:quantized_jobs",
        is_fixed=True,
    ),
    "widened": Suite(
        "16-bit operands with a float32 result: squares, and Llama-3-8B's weight gradients (TN)",
        [*cubes(2048, 4096, 8192), *(Case((n, k, 4096), "TN") for n, k in LLAMA)],
        small=cubes(32),
        jobs="perf.suites.layers:widened_jobs",
        allowed_dtypes=("bfloat16", "float16"),
    ),
    "weights": Suite(
        "Quantised weights, against bf16 torch",
        [
            *(
                case
                for name in (*shapes.FORMATS, "fp8 activations")
                for n, k in LLAMA
                for case in shapes.with_weights(name, n, k, rows=shapes.WEIGHT_ROWS)
            ),
            *shapes.with_weights("mxfp4", 5760, 2880, rows=(4, 256, 16384), experts=(32,)),
        ],
        small=[
            *shapes.with_weights("int4", 256, 128, rows=(1,)),  # Humming needs whole tiles.
            *shapes.with_weights("fp8 activations", 32, 128, rows=(32,)),
            *shapes.with_weights("mxfp4", 32, 64, rows=(8,), experts=(5,)),
        ],
        jobs="perf.suites.weights:jobs",
        first_call="perf.suites.weights:first_call",
        is_fixed=True,
    ),
    "grouped": Suite(
        "Experts: forward (NT), input gradient (NN), weight gradient (TN)",
        shapes.experts(8, (16384, 14336, 4096)) + shapes.experts(64, (16384, 1408, 2048)),
        small=shapes.experts(3, (96, 32, 48)),
        jobs="perf.suites.layers:grouped_jobs",
        is_fixed=True,
    ),
    "moe": Suite(
        "A whole layer of experts, against transformers': tokens × inner width × width",
        shapes.mixtures(many=8192, few=(1, 16)),
        small=[
            Case((tokens, 64, 64), batch=(2,), mode=mode, variant="uneven")
            for tokens, mode in ((6, "with backward"), (1, "decoding"), (1, "decoding int4"))
        ],
        jobs="perf.suites.moe:jobs",
        is_fixed=True,
    ),
    "loss": Suite(
        "An output head with its loss, forward and backward: tokens × vocabulary × width",
        HEADS,
        small=[(16, 300, 32)],
        jobs="perf.suites.loss:jobs",
        allowed_dtypes=("bfloat16",),
    ),
    "reductions": Suite(
        "Products that are reduced at once: searches, logsumexp, and two losses with backward",
        [
            *shapes.reduced("argmin", (2**20, 1024, 128), (32768, 32768, 768)),
            *shapes.reduced("logsumexp", (2**20, 1024, 128), (32768, 32768, 768)),
            *shapes.reduced("top 10", (4096, 2**20, 128), (1024, 2**20, 768)),
            *shapes.reduced("top 100", (16, 2**20, 768)),
            *shapes.reduced("contrastive", (32768, 32768, 768)),
            *shapes.reduced("log-probs", *HEADS),
        ],
        small=[
            *shapes.reduced("argmin", (48, 80, 32)),
            *shapes.reduced("logsumexp", (48, 80, 32)),
            *shapes.reduced("top 10", (16, 300, 32)),
            *shapes.reduced("top 100", (4, 300, 32)),
            *shapes.reduced("contrastive", (48, 48, 32)),
            *shapes.reduced("log-probs", (16, 300, 32)),
        ],
        jobs="perf.suites.reductions:jobs",
        is_fixed=True,
    ),
    "ladder": Suite(
        "The CUDA C rungs beside the CPU and the libraries",
        [*cubes(128, 256, 512, 1024), (1024, 512, 2048), *cubes(2000, 2048, 4096)],
        small=cubes(16, 32, 64),
        dtypes=("float32", "float16"),
        metric="GFLOP/s",
        jobs="perf.suites.products:ladder_jobs",
        allowed_dtypes=("float32", "float16"),
    ),
    "transfers": Suite(
        "The ladder from host to host, with allocation and copies",
        cubes(32, 64, 128, 256, 512, 1024, 2048, 4096),
        small=[],
        dtypes=("float32",),
        metric="GFLOP/s",
        jobs="perf.suites.products:transfer_jobs",
        allowed_dtypes=("float32", "float16"),
    ),
    "models": Suite(
        "GPT-2 training, and Llama prefill and decode, with and without override()",
        [],
        small=[],
        metric="steps/s",
        jobs="perf.suites.models:jobs",
        is_fixed=True,
        runs_last=True,
    ),
    "programs": Suite(
        "generate() and training steps in new processes, with override() or accelerate()",
        [],
        small=[],
        metric="requests/s",
        models=("llama", "qwen", "llama-8b"),
        tasks=("generate", "train", "lora", "accelerate-generate", "accelerate-train"),
        jobs="perf.suites.programs.overridden:jobs",
        is_fixed=True,
    ),
    "compiled": Suite(
        "Training steps, forwards and generate() under our torch.compile backend and Inductor",
        [],
        small=[],
        metric="steps/s",
        jobs="perf.suites.compiled.comparing:jobs",
        is_fixed=True,
    ),
    "fp8": Suite(
        "Training in fp8 against compiled bf16: a Llama-3-8B layer's products, and whole steps",
        [Case((tokens, 14336, 4096), variant="a layer") for tokens in (8192, 3001)],
        small=[Case((24, 48, 32), variant="a layer")],
        metric="steps/s",
        jobs="perf.suites.fp8:jobs",
        is_fixed=True,
    ),
}
SUITES["fp8-eager"] = replace(
    SUITES["fp8"],
    about="Training in fp8 against bf16, both in eager code",
    jobs="perf.suites.fp8:eager_jobs",
)
DEFAULT = ("square", "train", "decode", "prefill", "host")
CUSTOM = Suite("The shapes given", [], small=[])  # What --shape runs by itself.
