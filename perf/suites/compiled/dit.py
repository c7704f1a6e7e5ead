"""A diffusion transformer (DiT), built from timm's layers.

The original starts its modulation and its last layer at zero, which would hide every block from
the output. These keep torch's random weights.
"""

import torch
from timm.layers import Mlp, PatchEmbed
from timm.models.vision_transformer import Attention
from torch import Tensor, nn

CHANNELS = 4  # Those of the latent images that it denoises.
CLASSES = 1000  # ImageNet's, on one of which each image is conditioned.
TIMESTEPS = 1000  # The length of the schedule of noise.
FREQUENCIES = 128  # A timestep is described by a sine and a cosine at each of these.
LONGEST_PERIOD = 10_000  # The frequencies fall geometrically, from 1 to one over this.


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Normalise each token, then scale and shift it by the amounts given for its image."""
    return nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the condition (adaLN-Zero)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = Attention(width, num_heads=heads, qkv_bias=True)
        self.mlp = Mlp(width, 4 * width)
        self.mlp.act = nn.GELU(approximate="tanh")
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        amounts = self.modulation(condition).unsqueeze(1).chunk(6, dim=-1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = amounts
        x = x + gate * self.attention(_modulated(x, shift, scale))
        return x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))


class DiT(nn.Module):
    """Predicts the noise in each patch of a latent image, and the variance of that noise."""

    def __init__(self, *, image: int, patch: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.patches = PatchEmbed(image, patch, CHANNELS, width)
        self.positions = nn.Parameter(torch.randn(self.patches.num_patches, width))
        self.time = Mlp(2 * FREQUENCIES, width, width, act_layer=nn.SiLU)
        self.classes = nn.Embedding(CLASSES, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.head = nn.Linear(width, 2 * CHANNELS * patch**2)

    def forward(self, latents: Tensor, timesteps: Tensor, classes: Tensor) -> Tensor:
        # Without the copy, the first block's input would have other strides, and its own graph.
        x = self.patches(latents).contiguous() + self.positions
        exponents = torch.arange(FREQUENCIES, device=x.device) / FREQUENCIES
        angles = timesteps.unsqueeze(1) / LONGEST_PERIOD**exponents
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1).to(x.dtype)
        condition = self.time(waves) + self.classes(classes)
        for block in self.blocks:
            x = block(x, condition)
        shift, scale = self.modulation(condition).unsqueeze(1).chunk(2, dim=-1)
        return self.head(_modulated(x, shift, scale))
