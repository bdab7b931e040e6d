"""The built-in transformer. In every family its tensors have PaddleFleetX's names for GPT."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from fleetx.spec.block import expert_key, layer_of
from fleetx.spec.families import FAMILIES, GPT2, OPTION_KEYS, Family
from fleetx.spec.model import Activations, ModelSpec, Tensors
from fleetx.spec.rope import RopeScaling, RopeSpec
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
HEAD = "lm_head.weight"  # a language model's, unless it is tied to the embedding
SCORE = "score.weight"  # a classifier's head
DEFAULT_LENGTH = 2048  # of samples, where positions are rotary and may number 131,072
_SMALL_LENGTH, _SMALL_WINDOW, _SMALL_PADDING, _SMALL_LORA_RANK = 16, 5, 8, 4
_SMALL_EXPERTS, _SMALL_TOP_K = 4, 2


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(ModelSpec):
    """The defaults are GPT-2's."""

    vocab_size: int
    max_position_embeddings: int
    family: Family = GPT2
    num_key_value_heads: int | None = None  # see `key_value_heads`
    head_dim: int | None = None  # see `head_size`
    activation: str = "gelu_new"
    norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    attention_bias: bool = False  # these two add to those that the family always has
    mlp_bias: bool = False
    rope_theta: float | None = None  # None for learned positions
    rope_scaling: RopeScaling | None = None
    sliding_window: int | None = None
    full_attention_layers: tuple[int, ...] = ()  # the blocks that ignore the window
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of each branch
    attention_multiplier: float | None = None  # of the scores, in place of head_size ** -0.5
    logits_scaling: float = 1.0  # divides them
    num_classes: int | None = None  # None for a language model
    vocab_size_divisible_unit: int = 1
    initializer_range: float = 0.02
    attention_probs_dropout_prob: float = 0.0
    lora: LoraSpec | None = None
    freezes_embedding: bool = False

    fuses_attention: ClassVar[bool] = True
    recomputes_attention: ClassVar[bool] = True

    @classmethod
    def of(cls, model: Any, **given: Any) -> "TransformerSpec":
        """An option that is unset in `config.model` has its family's default."""
        family = FAMILIES[model.architecture]
        options = {key: getattr(cls, key) for key in OPTION_KEYS}
        for key, setting in family.options.items():
            options[key] = setting.default if getattr(model, key) is None else getattr(model, key)
        scaling, window = options["rope_scaling"], options["sliding_window"]
        options |= {
            "rope_scaling": scaling and RopeScaling(**scaling.model_dump()),
            "sliding_window": None if window == -1 else window,
            "full_attention_layers": tuple(sorted(set(options["full_attention_layers"] or ()))),
        }
        options["moe"] = model.moe
        return super().of(model, **{"family": family, **options, **given})

    def model_keys(self) -> dict[str, Any]:
        """The `Model` keys from which `of` makes this architecture, as YAML has them."""
        values = {key: getattr(self, key) for key in OPTION_KEYS} | {
            "num_key_value_heads": self.key_value_heads,
            "head_dim": self.head_size,
            "attention_multiplier": self.attention_multiplier or self.head_size**-0.5,
            "rope_scaling": self.rope_scaling and self.rope_scaling.as_dict(),
            "sliding_window": self.sliding_window or -1,
            "full_attention_layers": list(self.full_attention_layers) or None,
        }
        options = {key: values[key] if key in self.family.options else None for key in OPTION_KEYS}
        options["moe_configs"] = self.moe and asdict(self.moe)
        return {"architecture": self.family.model_type, **self.size_keys(), **options}

    def size_keys(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in SIZE_KEYS}

    def keys_beyond_gpt2(self) -> dict[str, Any]:
        """The architecture and the options, with None for each that a standard GPT-2 has too."""
        standard = TransformerSpec(**self.size_keys()).model_keys()  # type: ignore[arg-type]
        keys = (item for item in self.model_keys().items() if item[0] not in SIZE_KEYS)
        return {key: None if value == standard[key] else value for key, value in keys}

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeSpec | None:
        theta, scale = self.rope_theta, self.attention_multiplier
        gain = math.sqrt(scale * math.sqrt(self.head_size)) if scale else 1.0
        return RopeSpec(self.head_size, theta, self.rope_scaling, gain) if theta else None

    @property
    def context_length(self) -> int:
        """The longest sequence. A config.json that scales RoPE often keeps its old positions."""
        positions = self.max_position_embeddings
        return self.rope_scaling.stretched(positions) if self.rope_scaling else positions

    def window_of(self, index: int) -> int | None:
        return None if index in self.full_attention_layers else self.sliding_window

    def embedding_tensors(self) -> Tensors:
        is_tied = self.tie_word_embeddings and self.num_classes is None
        tables = {"words": replace(self._vocabulary(WORDS), tied=is_tied)}
        if self.rope is None:
            shape = self.max_position_embeddings, self.hidden_size
            tables["positions"] = TensorSpec(POSITIONS, shape, "embedding", self.initializer_range)
        trained = not self.freezes_embedding
        return self._with_lora({key: replace(x, trained=trained) for key, x in tables.items()})

    def block_tensors(self, index: int) -> Tensors:
        block, width, inner = f"{BLOCKS}.{index}", self.hidden_size, self.ffn_hidden_size

        def linear(
            key: str, role: Role, shape: tuple[int, ...], split_axis: int, expert: int | None = None
        ) -> TensorSpec:
            module = f"{block}.self_attn" if role == "attention" else block
            name = f"{module}.{expert_key(expert, key)}.weight"
            wants_bias = self.attention_bias if role == "attention" else self.mlp_bias
            # The row-parallel layers write to the residual stream, whose variance must not grow
            # with the depth.
            std = self.initializer_range / math.sqrt(1 if split_axis else 2 * self.num_layers)
            has_bias = wants_bias or key in self.family.biased
            return TensorSpec(name, shape, role, std, split_axis, has_bias, expert=expert)

        # Each key head has its group of queries, then its key, then its value.
        heads, size = self.key_value_heads, self.head_size
        qkv = width, heads, self.num_attention_heads // heads + 2, size
        up = (width, 2, inner) if self.family.gated_mlp else (width, inner)  # the gate comes first
        qk_norms = ("q_norm", "k_norm") if self.family.qk_norm else ()
        mlp: Tensors = {}
        if self.moe:
            shape = width, self.moe.num_experts
            mlp["router"] = TensorSpec(
                f"{block}.router.weight", shape, "router", self.initializer_range
            )
        for expert in range(self.moe.num_experts) if self.moe else [None]:
            mlp[expert_key(expert, "linear1")] = linear("linear1", "mlp", up, len(up) - 1, expert)
            mlp[expert_key(expert, "linear2")] = linear("linear2", "mlp", (inner, width), 0, expert)
        return self._with_lora(
            {
                "norm1": self._norm(f"{block}.norm1", width),
                "qkv_proj": linear("qkv_proj", "attention", qkv, 1),
                **{key: self._norm(f"{block}.self_attn.{key}", size) for key in qk_norms},
                "out_proj": linear("out_proj", "attention", (self.attention_width, width), 0),
                "norm2": self._norm(f"{block}.norm2", width),
                **mlp,
            }
        )

    def head_tensors(self) -> Tensors:
        tensors = {"norm": self._norm("gpt.decoder.norm", self.hidden_size)}
        if not (self.num_classes or self.tie_word_embeddings):
            tensors["lm_head"] = self._vocabulary(HEAD)
        tensors = self._with_lora(tensors)
        if self.num_classes:
            # It starts at zero, since a random head's gradients would disturb pretrained blocks.
            shape = self.hidden_size, self.num_classes
            tensors["score"] = TensorSpec(SCORE, shape, "head", split_axis=0, origin=Origin.ADDED)
        return tensors

    def sample_length(self, max_seq_len: int | None) -> int:
        positions = self.max_position_embeddings
        return max_seq_len or (min(positions, DEFAULT_LENGTH) if self.rope else positions)

    def attended_span(self, span: int) -> float:
        window = min(self.sliding_window or span, span)
        windowed = 1 - len(self.full_attention_layers) / self.num_layers
        return span - windowed * (span - window) ** 2 / span

    def padded_vocabulary(self, mp: int) -> int:
        return mp * self._vocabulary(WORDS).shard_length(mp)

    def activations(self, value_bytes: int, on_gpu: bool) -> Activations:
        usual, heads = super().activations(value_bytes, on_gpu), self.num_attention_heads
        # Dropout of the scores keeps a mask, and the scores that it leaves.
        dropped = (1 + value_bytes) * heads * (self.attention_probs_dropout_prob > 0)
        before_qk_norm = self.family.qk_norm * (heads + 2 * self.key_value_heads) * self.head_size
        # The CPU kernel recomputes the activation. A GPU also keeps the gate's.
        inner = self.family.gated_mlp if on_gpu else 0 if self.lora else -1
        chosen = self.moe.top_k if self.moe else 1
        # Each chosen expert's input and result, of which all tensor-parallel ranks have all.
        routed = chosen * (value_bytes + (value_bytes if on_gpu else 4)) * self.hidden_size
        return replace(
            usual,
            routed=routed if self.moe else 0,
            attention=usual.attention + value_bytes * before_qk_norm,
            scores=usual.scores + dropped,
            mlp=chosen * (usual.mlp + value_bytes * self.ffn_hidden_size * inner),
        )

    def layout_faults(
        self, mp: int, sep: int, pp: int, chunks: int, lengths: Mapping[str, int], sequence: bool
    ) -> Iterator[tuple[str, str]]:
        yield from super().layout_faults(mp, sep, pp, chunks, lengths, sequence)
        if self.key_value_heads % mp and self.hidden_size % mp:
            sizes = f"the {self.key_value_heads} key-value heads nor the width {self.hidden_size}"
            yield "mp", f"is {mp}, which divides neither {sizes}"

    def shrunk(self, chunks: int) -> "TransformerSpec":
        small, scaling = super().shrunk(chunks), self.rope_scaling
        if scaling and scaling.original_max_position_embeddings:
            scaling = replace(scaling, original_max_position_embeddings=_SMALL_LENGTH // 2)
        is_grouped = self.key_value_heads < self.num_attention_heads
        has_own_size = self.attention_width != self.hidden_size
        if moe := self.moe:
            top_k = min(moe.top_k, _SMALL_TOP_K)
            small = replace(small, moe=replace(moe, num_experts=_SMALL_EXPERTS, top_k=top_k))
        return replace(
            small,
            max_position_embeddings=_SMALL_LENGTH,
            num_key_value_heads=small.num_attention_heads // (1 + is_grouped),
            head_dim=small.hidden_size // small.num_attention_heads * (1 + has_own_size),
            rope_scaling=scaling,
            sliding_window=self.sliding_window and _SMALL_WINDOW,
            full_attention_layers=(0,) * bool(self.full_attention_layers),
            # With more, a rank would hold little but padding.
            vocab_size_divisible_unit=min(self.vocab_size_divisible_unit, _SMALL_PADDING),
            lora=self.lora and replace(self.lora, rank=min(self.lora.rank, _SMALL_LORA_RANK)),
        )

    def _vocabulary(self, name: str) -> TensorSpec:
        shape, unit = (self.vocab_size, self.hidden_size), self.vocab_size_divisible_unit
        return TensorSpec(name, shape, "vocabulary", self.initializer_range, 0, pad_to=unit)

    def _norm(self, name: str, width: int) -> TensorSpec:
        return TensorSpec(f"{name}.weight", (width,), "norm", has_bias=not self.family.rms_norm)

    def _with_lora(self, tensors: Tensors) -> Tensors:
        """Under LoRA these are frozen, and the targets among them get factors."""
        if not (lora := self.lora):
            return tensors
        return {
            key: tensor
            if lora.trains_vocabulary and tensor.role == "vocabulary"
            else replace(
                tensor,
                trained=False,
                origin=Origin.FROZEN_BASE,
                lora=lora if layer_of(key) in lora.targets else None,
            )
            for key, tensor in tensors.items()
        }
