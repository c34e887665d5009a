"""The character model: its vocabulary, and a small causal transformer."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

UNKNOWN = 0
"""The token of every character that the training text does not have."""
_CHUNK = 2**22


def _code_points(text: str) -> Iterator[np.ndarray[Any, Any]]:
    """In chunks, because indexing widens each to eight bytes."""
    for at in range(0, len(text), _CHUNK):
        yield np.frombuffer(text[at : at + _CHUNK].encode("utf-32-le", "surrogatepass"), "<u4")


def characters_in(text: str) -> list[int]:
    seen = np.zeros(sys.maxunicode + 1, bool)
    for points in _code_points(text):
        seen[points] = True
    return [int(point) for point in np.flatnonzero(seen)]


class Characters:
    """Token `n + 1` is the character with the nth code point."""

    def __init__(self, code_points: Sequence[int]) -> None:
        self.labels = ["unknown", *(repr(chr(point))[1:-1] if point < 128 else chr(point) for point in code_points)]
        self._characters = ["\ufffd", *map(chr, code_points)]
        self._tokens = np.full(sys.maxunicode + 1, UNKNOWN, np.int32)
        self._tokens[list(code_points)] = np.arange(1, len(code_points) + 1)
        self.writable = range(1, len(self._characters))
        # A token of its own would be trained on once an epoch, and a prompt would then begin with a stranger.
        self.start = int(self._tokens[ord("\n")])
        self.end: int | None = None

    def encode(self, text: str) -> np.ndarray[Any, Any]:
        return np.concatenate([self._tokens[:0], *(self._tokens[points] for points in _code_points(text))])

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in tokens)


class CharacterModel(nn.Module):
    """From tokens of the shape (batch, length) to the logits of the token that follows each."""

    angles: torch.Tensor

    def __init__(self, tokens: int, context: int, width: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        # Rotary positions: a model this small learns to attend by distance sooner than with a table of positions.
        pairs = width // heads // 2
        rates = 10_000.0 ** -(torch.arange(pairs) / pairs)
        self.register_buffer("angles", torch.outer(torch.arange(context), rates), persistent=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # What is added to the residual stream starts smaller, so that its size does not grow with depth.
                nn.init.normal_(parameter, std=width**-0.5 / (2 * layers if name.endswith("_out.weight") else 2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if (length := tokens.shape[1]) > len(self.angles):
            raise ValueError(f"the model reads at most {len(self.angles)} tokens, and was given {length}")
        angles = self.angles[:length, None]
        hidden, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for block in self.blocks:
            hidden = block(hidden, cos, sin)
        return F.linear(self.norm(hidden), self.embedding.weight)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.query_key = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)  # Not on the attention weights, which would cost the CPU its fused kernel.

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(hidden)
        value = self.value(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        x, y = self.query_key(normed).unflatten(-1, (2 * self.heads, -1)).chunk(2, -1)
        turned = torch.cat([x * cos - y * sin, x * sin + y * cos], -1).to(value.dtype)
        query, key = turned.transpose(1, 2).chunk(2, 1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        output: torch.Tensor = hidden + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden)))))
        return output
