"""`generate()` with a static cache, on twelve of Llama-3-8B's layers with its embedding and head.

transformers reads the prompt eagerly. It compiles the decoding step into a CUDA graph.
"""

import gc
from typing import Any

import torch
from torch import Tensor, nn

from perf.suites.compiled.program import Backend, Program
from perf.suites.programs import serving
from perf.suites.programs.serving import Architecture

LLAMA = serving.ARCHITECTURES["llama-8b"]._replace(num_hidden_layers=12)
# Its widths are those of one group of int4 weights, which is the least that can be quantised.
SMALL_LLAMA = Architecture("llama", 128, 128, 1, 2, 1, 64, tie_word_embeddings=False)
PROMPT, NEW_TOKENS = 128, 128  # With these, nearly all the time goes to decoding.
SMALL_PROMPT, SMALL_NEW_TOKENS = 3, 3  # The compiled step runs twice.
# With levels this far apart, a seventh of the random weights lie at int4's two ends. So nearly
# every group has both ends, and quantising finds the same levels again.
LEVEL_SPACING = 2**-8


def llama(backend: Backend, small: bool, weights: str | None = None) -> Program:
    """Build the program. If `weights` names a format, the layers are quantised to it."""
    from transformers import CompileConfig

    model = serving.language_model(SMALL_LLAMA if small else LLAMA).eval().requires_grad_(False)
    _round_to_int4_levels(model.model.layers)
    if weights:
        import tritongemm

        tritongemm.accelerate(model, weights=weights)
        gc.collect()  # The dense weights must not count towards the peak of memory.
    compiling: Any = CompileConfig(backend=backend)
    compiling._compile_all_devices = True  # Otherwise transformers compiles nothing on the CPU.
    length, new_tokens = (SMALL_PROMPT, SMALL_NEW_TOKENS) if small else (PROMPT, NEW_TOKENS)
    text = serving.random_tokens(model.config.vocab_size, 1, length + new_tokens)
    prompt = text[:, :length]

    def generate(**options: Any) -> Any:
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            cache_implementation="static",
            compile_config=compiling,
            **options,
        )

    def outputs() -> dict[str, Tensor]:
        """Return the logits of the compiled steps, with each new token forced to be the text's.

        Left to choose, two providers would part for good once a rounding picked another token.
        """
        forced = text[0].tolist()
        result = generate(
            prefix_allowed_tokens_fn=lambda _, so_far: [forced[len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.cat(result.logits[1:])}

    return Program(generate, outputs)


def _round_to_int4_levels(layers: nn.Module) -> None:
    """Give the layers weights that int4 holds exactly, so that it can be checked against bf16."""
    for module in layers.modules():
        if isinstance(module, nn.Linear):
            module.weight.div_(LEVEL_SPACING).round_().clamp_(-8, 7).mul_(LEVEL_SPACING)
