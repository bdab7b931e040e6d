"""GPT-2 in PyTorch, written for speed: the peer in the benchmarks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        inner = F.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + F.dropout(self.down(inner), self.dropout)


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, positions: int, width: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                feeds_residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(
                    parameter, std=0.02 / math.sqrt(2 * layers if feeds_residual else 1)
                )
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions.weight[: tokens.shape[1]]
        x = self.norm(self.blocks(F.dropout(x, self.dropout)))
        return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), labels.flatten())


class TransformersModel(nn.Module):
    """A model of transformers with its own loss and its default attention, called as GPT is."""

    def __init__(self, config: dict[str, Any]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).train()

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.model(tokens, labels=labels, shift_labels=labels, use_cache=False).loss


def fused_adamw(parameters: Iterable[Tensor]) -> torch.optim.AdamW:
    tensors = list(parameters)
    groups = [
        {"params": [p for p in tensors if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in tensors if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, 3e-4, betas=(0.9, 0.95), fused=True)
