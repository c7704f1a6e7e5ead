"""The `models` suite: transformers' models with random weights, with and without `override()`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritongemm
from perf.measuring import timing
from perf.measuring.cases import Suite
from perf.measuring.device import DEVICE, ON_GPU, peak_megabytes
from perf.measuring.rows import OURS, Row, verdict
from perf.measuring.runner import Jobs, Run

TRANSFORMERS = "transformers (in the 'models' extra)"
FULL_SIZE = ON_GPU
CONTEXTS: dict[str, Callable[[], Any]] = {
    "torch": contextlib.nullcontext,
    OURS: tritongemm.override,
}
GROUP = 128 if FULL_SIZE else 64  # How many quantised values share a scale.
MAX_DIFFERENCE = 0.03  # Between the two outputs, relative to their norm: a few bf16 roundings.


def jobs(_: Suite, run: Run) -> Jobs:
    if not run.finds("transformers", needed_by="models", package=TRANSFORMERS):
        return {}
    return {
        "GPT-2 training step": gpt2_step,
        "Llama prefill": llama_prefill,
        "Llama decode, batch 1": partial(llama_decode, 1),
        "Llama decode, batch 16": partial(llama_decode, 16),
        "Llama decode, batch 1, int4": partial(llama_decode, 1, "int4"),
        "Llama decode, batch 16, int4": partial(llama_decode, 16, "int4"),
    }


def _model(kind: str, config: Any) -> Any:
    import transformers

    with torch.device(DEVICE):
        return getattr(transformers, kind).from_config(config, dtype=torch.bfloat16)


def _llama() -> Any:
    """Build four layers of Llama-3-8B, with no output head."""
    from transformers import LlamaConfig

    width, inner, layers = (4096, 14336, 4) if FULL_SIZE else (64, 128, 1)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=1024,
    )
    return _model("AutoModel", config).eval().requires_grad_(False)


def gpt2_step() -> list[Row]:
    from transformers import GPT2Config

    small: dict[str, Any] = {"n_embd": 24, "n_layer": 1, "vocab_size": 99}
    small |= {"bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config() if FULL_SIZE else GPT2Config(**small)
    model = _model("AutoModelForCausalLM", config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(config.vocab_size, (8, 1024) if FULL_SIZE else (1, 8), device=DEVICE)

    def step() -> None:
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    logits = torch.no_grad()(lambda: model.eval()(tokens[:1]).logits)
    return _compare("GPT-2 training step", step, logits, timing.wall)


def llama_prefill() -> list[Row]:
    tokens = torch.randint(1024, (1, 4096 if FULL_SIZE else 32), device=DEVICE)
    model = _llama()

    def prefill() -> Tensor:
        return model(tokens, use_cache=False).last_hidden_state

    return _compare("Llama prefill", prefill, prefill, timing.wall)


class _FullCache:
    """A key-value cache that always writes its last slot, so that one graph serves every step."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        config = model.config
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, length
        self.slots = torch.randn(*shape, config.head_dim, dtype=model.dtype, device=DEVICE)

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        keys, values = self.slots[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def llama_decode(batch: int, weights: str | None = None) -> list[Row]:
    """Compare one decoding step in a CUDA graph.

    If `weights` names a format, ours are quantised, and torch gets the values they were rounded to.
    """
    model, length = _llama(), 1024 if FULL_SIZE else 16
    layers = [x for x in model.modules() if weights and isinstance(x, torch.nn.Linear)]
    quantized = [tritongemm.quantize(x.weight, weights or "", group_size=GROUP) for x in layers]
    dense = [x.dequantize() for x in quantized]

    @contextlib.contextmanager
    def using(values: Sequence[Tensor], context: Callable[[], Any]) -> Iterator[None]:
        for layer, value in zip(layers, values, strict=True):
            layer.weight = torch.nn.Parameter(value, requires_grad=False)
        with context():
            yield

    cache = _FullCache(model, batch, length)
    tokens = torch.randint(1024, (batch, 1), device=DEVICE)
    positions = torch.full_like(tokens, length - 1)

    def decode() -> Tensor:
        hidden = model.embed_tokens(tokens)
        rotation = model.rotary_emb(hidden, positions)
        for layer in model.layers:
            hidden = layer(hidden, None, positions, cache, position_embeddings=rotation)
        return model.norm(hidden)

    label = f"Llama decode, batch {batch}" + (f", {weights}" if weights else "")
    contexts = {
        name: partial(using, quantized if name == OURS else dense, context)
        for name, context in CONTEXTS.items()
    }
    return _compare(label, decode, decode, timing.graph, contexts)


def _compare(
    label: str,
    step: timing.Call,
    output: Callable[[], Tensor],
    clock: Callable[..., timing.Timer],
    contexts: Mapping[str, Callable[[], Any]] = CONTEXTS,
) -> list[Row]:
    """Time `step` within each provider's context, and check that our `output` is torch's."""
    with contexts["torch"]():
        expected = output().float()
    with contexts[OURS]():
        difference = ((output().float() - expected).norm() / expected.norm()).item()

    def within(context: Callable[[], Any], timer: timing.Timer) -> float:
        with context():
            return timer()

    rows, timers = {}, {}
    for name, context in contexts.items():
        rows[name] = dict[str, Any](case=label, dtype="bfloat16", provider=name)
        with context():
            step()  # The first step tunes, and makes the optimiser's state.
            rows[name]["peak MB"] = peak_megabytes(step)
            timers[name] = partial(within, context, clock([step]))
    seconds = timing.interleave(timers)
    for name, taken in seconds.items():
        rows[name] |= {"µs": taken * 1e6, "steps/s": 1 / taken, "ratio": seconds["torch"] / taken}
    rows[OURS] |= {"difference": difference, **verdict(difference <= MAX_DIFFERENCE)}
    return list(rows.values())
