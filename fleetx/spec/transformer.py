"""The built-in transformer. Its tensors have PaddleFleetX's names, which checkpoints keep."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fleetx.spec.families import GPT2, Family
from fleetx.spec.model import Activations, ModelSpec, Tensors
from fleetx.spec.tensor import LoraSpec, Origin, Role, TensorSpec

SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_layers",
    "num_attention_heads",
    "ffn_hidden_size",
    "max_position_embeddings",
)
EMBEDDINGS, BLOCKS = "gpt.embeddings", "gpt.decoder.layers"
WORDS, POSITIONS = (f"{EMBEDDINGS}.{kind}_embeddings.weight" for kind in ("word", "position"))
SCORE = "score.weight"  # a classifier's head
_SMALL_LENGTH, _SMALL_PADDING, _SMALL_LORA_RANK = 16, 8, 4


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(ModelSpec):
    vocab_size: int
    max_position_embeddings: int
    family: Family = GPT2
    num_classes: int | None = None  # None for a language model, whose head is its embedding
    vocab_size_divisible_unit: int = 1
    initializer_range: float = 0.02
    attention_probs_dropout_prob: float = 0.0
    lora: LoraSpec | None = None
    freezes_embedding: bool = False

    fuses_attention: ClassVar[bool] = True
    recomputes_attention: ClassVar[bool] = True

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def embedding_tensors(self) -> Tensors:
        width, std = self.hidden_size, self.initializer_range
        words = TensorSpec(
            WORDS,
            (self.vocab_size, width),
            "vocabulary",
            std,
            split_axis=0,
            tied=self.num_classes is None,
            pad_to=self.vocab_size_divisible_unit,
        )
        positions = TensorSpec(POSITIONS, (self.max_position_embeddings, width), "embedding", std)
        tables = {"words": words, "positions": positions}
        trained = not self.freezes_embedding
        return self._with_lora({key: replace(x, trained=trained) for key, x in tables.items()})

    def block_tensors(self, index: int) -> Tensors:
        block, width, inner = f"{BLOCKS}.{index}", self.hidden_size, self.ffn_hidden_size

        def column_parallel(name: str, role: Role, *outputs: int) -> TensorSpec:
            std, shape = self.initializer_range, (width, *outputs)
            return TensorSpec(f"{block}.{name}.weight", shape, role, std, 1, has_bias=True)

        def row_parallel(name: str, role: Role, inputs: int) -> TensorSpec:
            # These write to the residual stream, whose variance must not grow with the depth.
            std, shape = self.initializer_range / math.sqrt(2 * self.num_layers), (inputs, width)
            return TensorSpec(f"{block}.{name}.weight", shape, role, std, 0, has_bias=True)

        qkv = self.num_attention_heads, 3, self.head_size
        return self._with_lora(
            {
                "norm1": self._norm(f"{block}.norm1"),
                "qkv_proj": column_parallel("self_attn.qkv_proj", "attention", *qkv),
                "out_proj": row_parallel("self_attn.out_proj", "attention", width),
                "norm2": self._norm(f"{block}.norm2"),
                "linear1": column_parallel("linear1", "mlp", inner),
                "linear2": row_parallel("linear2", "mlp", inner),
            }
        )

    def head_tensors(self) -> Tensors:
        tensors = self._with_lora({"norm": self._norm("gpt.decoder.norm")})
        if self.num_classes:
            # It starts at zero, since a random head's gradients would disturb pretrained blocks.
            shape = self.hidden_size, self.num_classes
            tensors["score"] = TensorSpec(SCORE, shape, "head", split_axis=0, origin=Origin.ADDED)
        return tensors

    def sample_length(self, max_seq_len: int | None) -> int:
        return max_seq_len or self.max_position_embeddings

    def size_keys(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in SIZE_KEYS}

    def padded_vocabulary(self, mp: int) -> int:
        return mp * self.embedding_tensors()["words"].shard_length(mp)

    def activations(self, value_bytes: int, on_gpu: bool) -> Activations:
        usual, heads = super().activations(value_bytes, on_gpu), self.num_attention_heads
        # Dropout of the scores keeps a mask, and the scores that it leaves.
        dropped = (1 + value_bytes) * heads * (self.attention_probs_dropout_prob > 0)
        recomputes_gelu = not (on_gpu or self.lora)  # the CPU kernel does
        return replace(usual, scores=usual.scores + dropped, mlp=usual.mlp / (1 + recomputes_gelu))

    def shrunk(self, chunks: int) -> "TransformerSpec":
        return replace(
            super().shrunk(chunks),
            max_position_embeddings=_SMALL_LENGTH,
            # With more, a rank would hold little but padding.
            vocab_size_divisible_unit=min(self.vocab_size_divisible_unit, _SMALL_PADDING),
            lora=self.lora and replace(self.lora, rank=min(self.lora.rank, _SMALL_LORA_RANK)),
        )

    def _norm(self, name: str) -> TensorSpec:
        return TensorSpec(f"{name}.weight", (self.hidden_size,), "norm", has_bias=True)

    def _with_lora(self, tensors: Tensors) -> Tensors:
        """Under LoRA these are all frozen, and the targets among them get factors."""
        if not (lora := self.lora):
            return tensors
        return {
            key: replace(
                tensor,
                trained=False,
                origin=Origin.FROZEN_BASE,
                lora=lora if key in lora.targets else None,
            )
            for key, tensor in tensors.items()
        }
