"""The forwards of two vision transformers, without gradients. They need timm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.measuring.device import DEVICE
from perf.suites.compiled.program import Backend, Program

BATCH = 64  # Enough images to keep the GPU busier than the host.
SMALL_BATCH = 2  # Few enough for the interpreter.


class Size(NamedTuple):
    """The dimensions of a vision transformer. Its images and their patches are square."""

    image: int
    patch: int
    width: int
    layers: int
    heads: int


VIT_L = Size(image=224, patch=16, width=1024, layers=24, heads=16)
DIT_XL = Size(image=32, patch=2, width=1152, layers=28, heads=16)  # A latent of 256×256 pixels.
SMALL = Size(image=4, patch=2, width=32, layers=2, heads=2)  # Two layers, to share a graph.


def vit(backend: Backend, small: bool) -> Program:
    """Build ViT-L/16's classification of a batch of images."""
    from timm.models.vision_transformer import VisionTransformer

    size, batch = (SMALL, SMALL_BATCH) if small else (VIT_L, BATCH)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = VisionTransformer(
            img_size=size.image,
            patch_size=size.patch,
            embed_dim=size.width,
            depth=size.layers,
            num_heads=size.heads,
        )
        images = torch.randn(batch, 3, size.image, size.image, dtype=torch.bfloat16)
    _prepare(model, backend)

    @torch.no_grad()
    def outputs() -> dict[str, Tensor]:
        """Return every token's features, since the logits read only those of the first."""
        return {"features": model.forward_features(images)}

    return Program(torch.no_grad()(lambda: model(images)), outputs)


def dit(backend: Backend, small: bool) -> Program:
    """Build one step of DiT-XL/2's denoising of a batch of latent images."""
    from perf.suites.compiled.dit import CHANNELS, CLASSES, TIMESTEPS, DiT

    size, batch = (SMALL, SMALL_BATCH) if small else (DIT_XL, BATCH)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = DiT(**size._asdict())
        latents = torch.randn(batch, CHANNELS, size.image, size.image, dtype=torch.bfloat16)
        timesteps, classes = torch.randint(TIMESTEPS, (batch,)), torch.randint(CLASSES, (batch,))
    _prepare(model, backend)

    @torch.no_grad()
    def step() -> Tensor:
        return model(latents, timesteps, classes)

    return Program(step, outputs=lambda: {"noise": step()})


def _prepare(model: Any, backend: Backend) -> None:
    """Put the model in bf16 for inference, and compile its blocks, which all share one graph."""
    for block in model.to(torch.bfloat16).eval().blocks:
        block.compile(backend=backend, fullgraph=True)
