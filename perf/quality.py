"""`python -m perf.quality`: what each format does to a pretrained model's perplexity."""

import math
import os
import platform
from argparse import ArgumentTypeError
from collections.abc import Iterable
from pydoc_data.topics import topics
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritongemm
from perf import arguments
from perf.arguments import Parser

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The chapters of Python's language reference that are mostly prose. `help()` shows them.
CHAPTERS = "objects", "execmodel", "calls", "customization"
WINDOW = 512  # Tokens. Each window is read with no context before it.
# The default model's K of 576 is no multiple of int4's usual 128.
SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "fp8, fp8 activations": {"format": "fp8", "activations": "fp8"},
    "int4, groups of 32": {"format": "int4", "group_size": 32},
    "int4, groups of 64": {"format": "int4", "group_size": 64},
    "nvfp4": {"format": "nvfp4"},
    "nf4": {"format": "nf4"},
    "mxfp4": {"format": "mxfp4"},
}


@torch.no_grad()
def predictions(model: Any, windows: Tensor) -> Tensor:
    """The logits for every token but the first of each window."""
    return torch.cat([model(window[None]).logits[0, :-1] for window in windows])


def scores(logits: Tensor, dense_logits: Tensor, targets: Tensor) -> dict[str, float]:
    loss = divergence = 0.0
    for rows in torch.arange(len(targets)).split(WINDOW):  # This bounds the copies.
        found, dense = (x[rows].log_softmax(-1) for x in (logits, dense_logits))
        loss += F.nll_loss(found, targets[rows], reduction="sum").item()
        divergence += F.kl_div(found, dense, reduction="sum", log_target=True).item()
    return {
        "perplexity": math.exp(loss / len(targets)),
        "KL divergence": divergence / len(targets),
        "same top token": (logits.argmax(-1) == dense_logits.argmax(-1)).float().mean().item(),
    }


def measure(model: Any, windows: Tensor) -> pd.DataFrame:
    """A row for each scheme, in every linear layer but the head. The model is left quantised.

    The weights are rounded from bf16, and so have its scales. The model computes in float32,
    since a CPU without bf16 instructions is several times faster in that.
    """
    head, targets = model.get_output_embeddings(), windows[:, 1:].flatten()
    layers = [x for x in model.modules() if isinstance(x, nn.Linear) and x is not head]
    dense = {layer: layer.weight.detach().bfloat16() for layer in layers}
    elements = sum(weight.numel() for weight in dense.values())
    dense_logits = predictions(model.float(), windows)

    def row(weights: Iterable[Tensor], logits: Tensor) -> dict[str, float]:
        bits = 8 * sum(weight.nbytes for weight in weights) / elements
        return {"bits": bits} | scores(logits, dense_logits, targets)

    rows = {"bf16": row(dense.values(), dense_logits)}
    for name, scheme in SCHEMES.items():
        for layer, weight in dense.items():
            quantized = tritongemm.quantize(weight, **scheme)
            layer.weight = nn.Parameter(quantized.float(), requires_grad=False)
        rows[name] = row((x.weight for x in layers), predictions(model, windows))
    return pd.DataFrame(rows).T


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text.lower()).device
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        raise ArgumentTypeError(str(error).splitlines()[0]) from None


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m perf.quality", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        type=os.path.expanduser,
        default=MODEL,
        help=f"a name or a folder (default: {MODEL})",
    )
    add("--text", type=arguments.path, help="a UTF-8 file (default: Python's reference)")
    add("--windows", type=int, default=8, help=f"how many, of {WINDOW} tokens each")
    add("--device", type=_device, default="cpu")
    args = parser.parse_args(argv)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        text = (
            args.text.read_text("utf-8-sig")
            if args.text
            else "\n".join(topics[x] for x in CHAPTERS)
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")

    def loaded(kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(args.model, **options)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load the model {args.model}: {str(error).splitlines()[0]}")

    tokens = loaded(AutoTokenizer)(text, verbose=False)["input_ids"]
    if not 1 <= args.windows <= len(tokens) // WINDOW:
        parser.error(
            f"the text has {len(tokens)} tokens, so not {args.windows} windows of {WINDOW}"
        )
    windows = torch.tensor(tokens[: args.windows * WINDOW], device=args.device).view(-1, WINDOW)
    model = loaded(AutoModelForCausalLM, dtype=torch.bfloat16)

    source = args.text or f"the language reference of Python {platform.python_version()}"
    print(f"{args.model} on {args.device}, {windows.numel()} tokens of {source}")
    print(measure(model.to(args.device), windows).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
