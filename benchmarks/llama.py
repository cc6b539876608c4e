"""Llama's decode step over a static cache, with random weights and any kind of linear layer.

It has transformers' arithmetic and its seven separate projections. Each block owns its cache, so all blocks can
share one compiled function.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head_width(self):
        return self.width // self.heads


SHAPES = {"8b": Shape(32, 4096, 14336, 32, 8, 128256), "tiny": Shape(3, 128, 256, 4, 2, 512)}


def random_weight(rows, columns):
    return torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=columns**-0.5)


def dense_layer(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, shape, make_layer, batch, length):
        super().__init__()
        width, hidden, kv_width = shape.width, shape.hidden, shape.kv_heads * shape.head_width
        self.q, self.k, self.v, self.o = (
            make_layer(random_weight(rows, width)) for rows in (width, kv_width, kv_width, width)
        )
        self.gate, self.up = (make_layer(random_weight(hidden, width)) for _ in range(2))
        self.down = make_layer(random_weight(width, hidden))
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, 1e-5, dtype=torch.bfloat16) for _ in range(2))
        for name in "keys", "values":
            self.register_buffer(name, torch.randn(batch, shape.kv_heads, length, shape.head_width).bfloat16())

    def forward(self, x, position, cos, sin, mask):
        batch, kv_heads, _, head_width = self.keys.shape
        normed = self.attention_norm(x)
        # The query heads that share a key head attend as one sequence, so that the cache is not copied for each.
        q, k, v = (layer(normed).view(batch, kv_heads, -1, head_width) for layer in (self.q, self.k, self.v))
        self.keys[:, :, position] = _rotate(k, cos, sin)
        self.values[:, :, position] = v
        attended = F.scaled_dot_product_attention(_rotate(q, cos, sin), self.keys, self.values, mask)
        x = x + self.o(attended.reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """`make_layer` makes a linear layer from its weight. The embedding and the output head stay in bfloat16."""

    def __init__(self, shape, make_layer, batch, length):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(random_weight(shape.vocabulary, shape.width))
        self.blocks = nn.ModuleList(Block(shape, make_layer, batch, length) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5, dtype=torch.bfloat16)
        self.head = dense_layer(random_weight(shape.vocabulary, shape.width))
        self.places = torch.arange(length)
        angles = self.places[:, None] * 5e5 ** -(torch.arange(0, shape.head_width, 2) / shape.head_width).repeat(2)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def forward(self, tokens, position):
        """The logits after one token of each sequence. `position` is a tensor of one element."""
        x = self.embedding(tokens)
        mask = x.new_zeros(1, 1, 1, len(self.places)).masked_fill(self.places > position, -torch.inf)
        cos, sin = self.cos[position], self.sin[position]
        for block in self.blocks:
            x = block(x, position, cos, sin, mask)
        return self.head(self.norm(x))
