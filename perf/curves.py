"""`python -m perf.curves`: train a small language model in bf16 and in fp8, and plot the losses."""

import math
import platform
import sysconfig
import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import tritongemm
from perf import arguments
from perf.arguments import Parser
from perf.measuring.device import DEVICE, ON_GPU
from perf.reporting.plots import style

PRECISIONS = {"bf16": None, "fp8": "fp8"}
COLOURS = {"bf16": style.DARK, "fp8": style.BLUE}
BYTES = 256  # Each byte of the text is a token, so no tokenizer is needed.
HEAD_WIDTH = 64
HELD_OUT_EVERY = 20  # One in so many windows is never trained on.
EVALUATIONS, EVALUATED_BATCHES = 20, 8  # The points of a curve, and the batches for each.
PEAK_RATE, WARM_UP_SHARE = 1e-3, 0.05  # The learning rate then falls to 0 along a cosine.
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


class Block(nn.Module):
    """A decoder layer with RMSNorm and SwiGLU. All its products have the given precision."""

    def __init__(self, width: int, precision: str | None) -> None:
        super().__init__()
        layer = partial(tritongemm.nn.Linear, bias=False, precision=precision)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = layer(width, 3 * width), layer(width, width)
        self.gate, self.up = layer(width, 3 * width), layer(width, 3 * width)
        self.down, self.precision = layer(3 * width, width), precision

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        queries, keys, values = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        weights = self.gate.weight, self.up.weight
        gated = tritongemm.gated_linear(self.mlp_norm(x), *weights, precision=self.precision)
        return x + self.down(gated)


class Model(nn.Module):
    def __init__(self, width: int, layers: int, length: int, precision: str | None) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, precision) for _ in range(layers)))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))
        for weight in (x for x in self.parameters() if x.dim() == 2):
            nn.init.normal_(weight, std=0.02)  # As in GPT-2.

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean loss of predicting each byte from those before it."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = self.head(self.blocks(self.tokens(inputs) + self.positions.weight))
            return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: Model, windows: Tensor, batch: int, steps: int, seed: int) -> dict[int, float]:
    """Return the loss on held-out text after some of the steps, the last among them."""
    is_held_out = torch.arange(len(windows), device=DEVICE) % HELD_OUT_EVERY == 0
    training, held_out = windows[~is_held_out], windows[is_held_out]
    held_out = held_out[:: math.ceil(len(held_out) / (EVALUATED_BATCHES * batch))]
    optimiser = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.95), fused=True)
    draws, losses = torch.Generator(DEVICE).manual_seed(seed), {}
    for step in trange(1, steps + 1, leave=False):
        share = min(step / (WARM_UP_SHARE * steps), (1 + math.cos(math.pi * step / steps)) / 2)
        optimiser.param_groups[0]["lr"] = PEAK_RATE * share
        chosen = torch.randint(len(training), (batch,), generator=draws, device=DEVICE)
        model(training[chosen]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                total = sum(model(x).item() * len(x) for x in held_out.split(batch))
            losses[step] = total / len(held_out)
    return losses


def plot(curves: pd.DataFrame, title: str, machine: str, file: Path) -> None:
    """Draw every run, and below that how far each is from the mean of the runs in bf16."""
    figure = style.new_figure(height=5)
    whole, close = figure.subplots(2, sharex=True)
    mean = curves[curves["precision"] == "bf16"].groupby("step")["loss"].mean()
    for (precision, seed), run in curves.groupby(["precision", "seed"]):
        loss, look = run.set_index("step")["loss"], {"color": COLOURS[precision], "linewidth": 1}
        whole.plot(loss, label=None if seed else precision, **look)
        close.plot(100 * (loss / mean - 1), **look)
    whole.set(ylabel="held-out loss, nats a byte")
    close.set(xlabel="step", ylabel="% above bf16's mean")
    whole.legend(frameon=False, fontsize=style.FONT)
    for axes in whole, close:
        style.tidy(axes)
    style.save(figure, title, machine, file)


def _standard_library() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    files = (x for x in root.rglob("*.py") if not NOT_THE_LIBRARY & {*x.relative_to(root).parts})
    return b"".join(x.read_bytes() for x in sorted(files))


def _parser() -> Parser:
    parser = Parser(prog="python -m perf.curves", description=__doc__)
    add = parser.add_argument
    add("--text", type=arguments.path, help="any file (default: Python's standard library)")
    add("--out", type=arguments.path, help="a folder (default: a new one in results/)")
    for name, default, about in (
        ("steps", 2000, "of each run"),
        ("seeds", 3, "each has a run in both precisions"),
        ("width", 512, f"a multiple of {HEAD_WIDTH}"),
        ("layers", 4, "of the model"),
        ("batch", 32, "windows in a step"),
        ("length", 256, "bytes in a window"),
    ):
        add(
            f"--{name}", type=arguments.count, default=default, help=f"{about} (default: {default})"
        )
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, not {args.width}")
    folder = args.out or Path("results", time.strftime("%Y%m%d-%H%M%S"))
    table, picture = folder / "curves.csv", folder / "curves.png"
    for file in filter(Path.exists, (table, picture)):
        parser.error(f"{file} exists and would be overwritten; choose another --out")
    try:
        text = args.text.read_bytes() if args.text else _standard_library()
        if len(text) < 2 * (args.length + 1):
            parser.error(f"the text has {len(text)} bytes, which is less than two windows")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {error.filename}: {error.strerror}")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(DEVICE)
    windows = tokens.unfold(0, args.length + 1, args.length + 1)

    rows = []
    for seed in range(args.seeds):
        for name, precision in PRECISIONS.items():
            torch.manual_seed(seed)
            model = Model(args.width, args.layers, args.length, precision).to(DEVICE)
            losses = train(model, windows, args.batch, args.steps, seed)
            rows += [(name, seed, step, loss) for step, loss in losses.items()]
            curves = pd.DataFrame(rows, columns=["precision", "seed", "step", "loss"])
            curves.to_csv(table, index=False)

    source = args.text or f"the standard library of Python {platform.python_version()}"
    title = (
        f"{sum(x.numel() for x in model.parameters()) / 1e6:.1f} million parameters, "
        f"{args.batch * args.length} bytes a step, {len(text) / 1e6:.1f} MB of {source}"
    )
    machine = f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}"
    plot(curves, title, machine, picture)
    final = curves[curves["step"] == args.steps].groupby("precision")["loss"]
    summary = final.agg(["mean", "min", "max"]).to_string(float_format="{:.4f}".format)
    print(title, machine, "The final loss on held-out text, over the seeds:", summary, sep="\n")
    print(f"Saved in {folder}")


if __name__ == "__main__":
    main()
