"""The programs of the `programs` suite. Each function here runs in a process that holds one.

tritongemm is imported only where it is used, so that torch's process is the program without us.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perf.measuring.device import DEVICE, ON_GPU, peak_megabytes, synchronize
from perf.measuring.processes import on_one_core
from perf.measuring.rows import Row, verdict

NEW_TOKENS = 16 if ON_GPU else 2
TRAINING_BATCH = 2
SAMPLE_SIZE = 2**15  # The elements of an output that are sent back to be compared.
# How far an output may be from torch's, relative to its norm. bf16's roundings add up through the
# layers and back, but a wrong product gives about 1.
MAX_DIFFERENCE = 0.1


class Architecture(NamedTuple):
    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = True


ARCHITECTURES = {
    "llama": Architecture("llama", 2048, 8192, 16, 32, 8, 128256),  # Llama-3.2-1B.
    "qwen": Architecture("qwen2", 896, 4864, 24, 14, 2, 151936),  # Qwen2.5-0.5B.
    # Four of Llama-3-8B's layers, with its embedding and its head.
    "llama-8b": Architecture("llama", 4096, 14336, 4, 32, 8, 128256, tie_word_embeddings=False),
}


class Response(NamedTuple):
    seconds: float
    output: np.ndarray


class Turn(NamedTuple):
    response: Response
    peak_megabytes: float


class Program(NamedTuple):
    model: Any
    run: Callable[[Tensor], Tensor]  # From tokens to an output that depends on every layer.
    batch: int
    vocabulary: int


_program: Program


def build(name: str, task: str, *, provider: str = "torch", batch: int = TRAINING_BATCH) -> None:
    """Make the model on the device, with the same random weights in every process."""
    global _program
    # cuDNN's attention makes a plan for each new length, which would swamp the times we are after.
    torch.backends.cuda.enable_cudnn_sdp(False)
    shape = ARCHITECTURES[name]
    shape = shape if ON_GPU else Architecture(shape.model_type, 32, 48, 1, 2, 1, 64)
    model = language_model(shape)
    with torch.device(DEVICE):
        model = _with_lora(model) if task == "lora" else model
    _speed_up(model, task, provider)
    if task == "generate":
        _program = Program(model, partial(_generate, model.eval()), 1, shape.vocab_size)
    else:
        _program = Program(model, _trainer(model.train()), batch, shape.vocab_size)
    synchronize()


def language_model(shape: Architecture, **settings: Any) -> Any:
    """Build a bf16 model on the device from a fixed seed. `settings` are added to its config.

    It has no token that ends a text, so `generate()` always runs for as long as it is asked to.
    """
    import transformers

    config = transformers.AutoConfig.for_model(
        **shape._asdict(), **settings, bos_token_id=None, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _speed_up(model: Any, task: str, provider: str) -> None:
    """Apply a peer. Ours is left to `accelerate`, whose time counts toward the first request."""
    if provider == "liger":  # With its norms and rotary embedding too, as is its default.
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    elif provider == "torch.compile" and task == "generate":
        # transformers then compiles the decoding step, and replays it as a CUDA graph.
        model.generation_config.cache_implementation = "static"
    elif provider == "torch.compile":
        # As large models are compiled: the layers share one graph, and the loss has another.
        for layer in model.model.layers:
            layer.compile(fullgraph=True)
        model.loss_function = torch.compile(model.loss_function)


def _with_lora(model: Any) -> Any:
    """Add float32 adapters to the queries and values, as is peft's default.

    Both factors start random. With the usual zeros, the first one's gradient would be zero.
    """
    import peft

    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _generate(model: Any, tokens: Tensor) -> Tensor:
    """Generate, and return the first new token's logits.

    Later ones cannot be compared: they differ for good once a rounding picks another token.
    """
    return model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    ).logits[0]


def _trainer(model: Any) -> Callable[[Tensor], Tensor]:
    """Make a training step that returns a gradient of the first layer."""
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    watched = next(x for name, x in trained.items() if "v_proj" in name)
    # A rate of 0 costs the same, and keeps the weights equal in all the processes.
    optimizer = torch.optim.AdamW(trained.values(), lr=0.0, fused=True)

    def step(tokens: Tensor) -> Tensor:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        gradient = watched.grad
        optimizer.zero_grad()
        return gradient

    return step


def override(options: dict[str, Any]) -> float:
    """Override for the rest of the process. Returns the seconds that took, without the import."""
    import tritongemm

    start = time.perf_counter()
    tritongemm.override(**options)
    return time.perf_counter() - start


def accelerate() -> float:
    """Accelerate the model. Returns the seconds that took, without the import."""
    import tritongemm

    start = time.perf_counter()
    tritongemm.accelerate(_program.model)
    return time.perf_counter() - start


def wait() -> None:
    import tritongemm

    tritongemm.wait()


def serve(length: int, pinned: bool = False) -> Response:
    """Time one request of `length` tokens, on one core if it is `pinned`.

    Pin only a warm request: a compiler that it started would inherit the one core.
    """
    tokens = random_tokens(_program.vocabulary, _program.batch, length)
    with on_one_core() if pinned else nullcontext():
        seconds, output = timed(partial(_program.run, tokens))
    return Response(seconds, output.flatten()[:SAMPLE_SIZE].float().cpu().numpy())


def random_tokens(vocabulary: int, batch: int, length: int) -> Tensor:
    """Return a batch of tokens on the device, which is the same in every process."""
    seeded = torch.Generator().manual_seed(length)
    return torch.randint(vocabulary, (batch, length), generator=seeded).to(DEVICE)


def timed(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """Make a call, and return the seconds until the device had finished it, and its result."""
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


def warm(length: int) -> None:
    for _ in range(3):  # To compile, to record any CUDA graph, and to replay it.
        serve(length)
        if "tritongemm" in sys.modules:
            wait()
    torch.cuda.empty_cache()


def take_turn(length: int) -> Turn:
    """Time a warm request, find its peak of memory, and give that memory back.

    The GPU has no room for every process to keep its allocator's blocks, so an untimed request
    first takes them again.
    """
    serve(length)
    responses: list[Response] = []
    peak = peak_megabytes(lambda: responses.append(serve(length, pinned=True)))
    torch.cuda.empty_cache()
    return Turn(responses[0], peak)


def check(theirs: list[Response], ours: list[Response]) -> Row:
    """Return the worst difference between our outputs and torch's, and its verdict."""
    norm, pairs = np.linalg.norm, zip(theirs, ours, strict=True)
    difference = float(np.max([norm(y.output - x.output) / norm(x.output) for x, y in pairs]))
    return {"difference": difference, **verdict(difference <= MAX_DIFFERENCE)}  # NaN fails.
