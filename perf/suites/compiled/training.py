"""A language model's training step: the forward with labels and the backward, but no optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from perf.suites.compiled.program import Backend, Program
from perf.suites.programs import serving
from perf.suites.programs.serving import Architecture

BATCH, LENGTH = 4, 2048  # These make the 8192 tokens of a step.
SMALL_BATCH, SMALL_LENGTH = 2, 8  # Few enough for the interpreter.
LOSS = "loss"  # The name of the loss among the outputs.

# Two of Qwen3-30B-A3B's layers, with its embedding and its head.
QWEN_MOE = Architecture("qwen3_moe", 2048, 6144, 2, 32, 4, 151936, tie_word_embeddings=False)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# One rounding in a router can send a token to another expert. That alone moves these layers'
# gradients by nearly the bound, so they are not compared.
UPSET_BY_ROUTING = ("q_proj", "k_proj")


def dense(
    name: str,
    backend: Backend | None,
    small: bool,
    prepare: Callable[[Any], object] = lambda _: None,
    has_head: bool = True,
) -> Program:
    """Build the step of the model that has this name in `serving.ARCHITECTURES`.

    `prepare` may change the model before it is compiled. With no backend it is not compiled.
    """
    shape = serving.ARCHITECTURES[name]
    model = serving.language_model(_shrunk(shape) if small else shape)
    prepare(model)
    return (_with_head if has_head else _layers_alone)(model, backend, small)


def with_experts(backend: Backend, small: bool, has_head: bool = True) -> Program:
    """Build the step of Qwen3-30B-A3B's layers, with transformers' `grouped_mm` experts."""
    model = serving.language_model(
        _shrunk(QWEN_MOE) if small else QWEN_MOE,
        **(SMALL_EXPERTS if small else EXPERTS),
        head_dim=16 if small else 128,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    if backend != "inductor":
        import tritongemm  # The baseline's process runs without it.

        for layer in model.model.layers:
            tritongemm.accelerate(layer.mlp.experts)
    return (_with_head if has_head else _layers_alone)(model, backend, small, UPSET_BY_ROUTING)


def _shrunk(shape: Architecture) -> Architecture:
    """Return a tiny model of the same kind. It has two layers, so that they share a graph."""
    return Architecture(shape.model_type, 32, 48, 2, 2, 1, 64, shape.tie_word_embeddings)


def _with_compiled_layers(model: Any, backend: Backend | None, small: bool) -> tuple[Any, Tensor]:
    """Compile one graph that all the layers share. Return the decoder, and a step's tokens."""
    decoder = model.train().model
    for layer in decoder.layers if backend else ():
        layer.compile(backend=backend, fullgraph=True)
    batch, length = (SMALL_BATCH, SMALL_LENGTH) if small else (BATCH, LENGTH)
    return decoder, serving.random_tokens(model.config.vocab_size, batch, length)


def _layers_alone(
    model: Any, backend: Backend | None, small: bool, unchecked: tuple[str, ...] = ()
) -> Program:
    """Leave out the embedding, the head and the loss. A fixed gradient comes from the head."""
    decoder, tokens = _with_compiled_layers(model, backend, small)
    hidden = decoder.embed_tokens(tokens).detach().requires_grad_()
    decoder.embed_tokens, decoder.norm, model.lm_head = nn.Identity(), nn.Identity(), nn.Identity()
    gradient = hidden.detach().flip(1)

    def step() -> Tensor:
        model.zero_grad()
        hidden.grad = None
        output = decoder(inputs_embeds=hidden, use_cache=False).last_hidden_state
        output.backward(gradient)
        return output.detach()

    return Program(step, outputs=lambda: {"output": step(), **_gradients(model, unchecked)})


def _with_head(
    model: Any, backend: Backend | None, small: bool, unchecked: tuple[str, ...] = ()
) -> Program:
    """Compile the model as two graphs: one for the layers, and one for the loss."""
    decoder, tokens = _with_compiled_layers(model, backend, small)
    vocabulary = model.config.vocab_size
    # The last norm moves into the loss's graph, since it would otherwise run eagerly.
    norm, decoder.norm = decoder.norm, nn.Identity()

    @torch.compile(backend=backend or "eager", fullgraph=True, disable=not backend)
    def head_with_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(norm(hidden)), labels, vocabulary)

    def step() -> Tensor:
        model.zero_grad()
        norm.zero_grad()
        loss = head_with_loss(decoder(tokens, use_cache=False).last_hidden_state, tokens)
        loss.backward()
        return loss.detach()

    return Program(step, outputs=lambda: {LOSS: step(), **_gradients(model, unchecked)})


def _gradients(model: Any, unchecked: tuple[str, ...]) -> dict[str, Tensor]:
    """Return the gradients of the head, and of the first layer's linear layers.

    The first layer's have come back through all the others. Layers whose names end in one of
    `unchecked` are left out. So are the experts and their router, which are not linear layers.
    """
    modules = [("lm_head", model.lm_head), *model.model.layers[0].named_modules()]
    linear: dict[str, Any] = {name: x for name, x in modules if isinstance(x, nn.Linear)}
    return {
        f"gradient of {name}": parameter.grad
        for prefix, module in linear.items()
        if not prefix.endswith(unchecked)
        for name, parameter in module.named_parameters(prefix)
    }
