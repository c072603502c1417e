"""Transformers in which every position sees every other: one for images, and a text denoiser."""

import math

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


class EncoderBlock(nn.Module):
    """A transformer block with no causal mask. `fused` selects `scaled_dot_product_attention`."""

    def __init__(self, heads: int, head_dim: int, fused: bool = True) -> None:
        super().__init__()
        width = heads * head_dim
        self.heads, self.fused = heads, fused
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = scaled_dot_product_attention(query, key, value)
        else:
            mixed = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        output: torch.Tensor = x + self.mlp(x)
        return output


class VisionTransformer(nn.Module):
    """A vision transformer that classifies images from their patches."""

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        classes: int,
        patch_size: int,
        depth: int,
        heads: int,
        head_dim: int,
        fused_attention: bool,
    ) -> None:
        super().__init__()
        channels, rows, columns = image_shape
        width, patches = heads * head_dim, (rows // patch_size) * (columns // patch_size)
        self.patches = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.positions = nn.Parameter(0.5 * torch.randn(patches, width))
        self.blocks = nn.Sequential(
            *(EncoderBlock(heads, head_dim, fused_attention) for _ in range(depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).mT + self.positions
        logits: torch.Tensor = self.head(self.blocks(x).mean(1))
        return logits


class TextDenoiser(nn.Module):
    """A text diffusion model: it predicts the original tokens, at noise levels 1 to `timesteps`."""

    def __init__(
        self, vocabulary: int, length: int, timesteps: int, width: int, depth: int, heads: int
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.levels = nn.Embedding(timesteps + 1, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(EncoderBlock(heads, width // heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        nn.init.zeros_(self.levels.weight)

    def forward(self, words: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
        x = self.words(words) + self.positions + self.levels(level)[:, None]
        logits: torch.Tensor = self.head(self.blocks(x))
        return logits
