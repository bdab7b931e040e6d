"""The built-in transformer. In every family its tensors have PaddleFleetX's names for GPT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from fleetx.spec.assembly import block_of, rope_of
from fleetx.spec.block import Activations, BlockSpec, MoeSpec, NormSpec, Tensors
from fleetx.spec.families import FAMILIES, GPT2, OPTION_KEYS, Family
from fleetx.spec.model import BlockKind, ModelSpec, listable
from fleetx.spec.rope import RopeScaling, RopeSpec
from fleetx.spec.shrinking import shrunk_transformer
from fleetx.spec.tensor import Axes, LoraSpec, Origin, TensorSpec

SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_layers",
    "num_attention_heads",
    "ffn_hidden_size",
    "max_position_embeddings",
)
# The options that list blocks. Only these, and shared keys and values, make blocks differ.
LAYER_KEYS = tuple(x for x in OPTION_KEYS if x.endswith("_layers") and not x.startswith("num_"))
EMBEDDINGS, BLOCKS = "gpt.embeddings", "gpt.decoder.layers"
WORDS, POSITIONS = (f"{EMBEDDINGS}.{kind}_embeddings.weight" for kind in ("word", "position"))
LAYER_WORDS = f"{EMBEDDINGS}.layer_embeddings.weight"  # all blocks' own, side by side
HEAD = "lm_head.weight"  # a language model's, unless it is tied to the embedding
SCORE = "score.weight"  # a classifier's head
_TABLE: Axes = None, "width"
DEFAULT_LENGTH = 2048  # of samples, where positions are rotary and may number 131,072
ROUTER_KEYS = ("num_experts", "top_k", "norm_topk_prob")  # those that every MoE stores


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
    attention_bias: bool = False  # see `Family.biases` for these three
    mlp_bias: bool = False
    use_bias: bool = False
    use_qk_norm: bool = False
    rope_theta: float | None = None  # None for learned positions
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: float = 1.0
    rope_interleave: bool = False
    nope_layers: tuple[int, ...] = ()  # the blocks that have no RoPE
    sliding_window: int | None = None
    sliding_rope_theta: float | None = None  # if set, blocks with the window have no scaling
    full_attention_layers: tuple[int, ...] = ()  # the blocks that ignore the window
    global_head_dim: int | None = None  # these three are for the blocks without a window
    num_global_key_value_heads: int | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int | None = None  # the last blocks; see `key_sources`
    kv_lora_rank: int | None = None  # if set, attention is latent, with the four keys below
    q_lora_rank: int | None = None
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0
    linear_attention_layers: tuple[int, ...] = ()  # the blocks that have the gated delta rule
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_conv_kernel_dim: int = 0
    conv_layers: tuple[int, ...] = ()  # the blocks that have a gated short convolution
    conv_kernel_size: int = 0
    conv_bias: bool = False
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    moe: MoeSpec | None = None
    mlp_only_layers: tuple[int, ...] = ()  # the blocks that have no experts
    dense_ffn_hidden_size: int | None = None  # see `dense_inner_size`
    use_double_wide_mlp: bool = False  # in the blocks that reuse keys and values
    hidden_size_per_layer_input: int = 0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of each branch
    attention_multiplier: float | None = None  # of the scores, in place of head_size ** -0.5
    query_pre_attn_scalar: int | None = None  # in place of the head size there
    logits_scaling: float = 1.0  # divides them
    final_logit_softcapping: float | None = None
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
        options = {key: getattr(cls, key) for key in OPTION_KEYS} | family.constants
        for key, (_, default) in family.options.items():
            value = default if getattr(model, key) is None else getattr(model, key)
            options[key] = value(listable(model.num_layers)) if callable(value) else value
        if options["sliding_window"] == -1:
            options |= {"sliding_window": None, "full_attention_layers": None}
        if scaling := options["rope_scaling"]:
            options["rope_scaling"] = RopeScaling(**scaling.model_dump())
        options |= {key: tuple(sorted(set(options[key] or ()))) for key in LAYER_KEYS}
        return super().of(model, **{"family": family, **options, **given})

    def model_keys(self) -> dict[str, Any]:
        """The `Model` keys from which `of` makes this architecture, as YAML has them."""
        values: dict[str, Any] = {key: getattr(self, key) for key in OPTION_KEYS} | {
            "num_key_value_heads": self.key_value_heads,
            "head_dim": None if self.family is GPT2 and self.heads_fill_width else self.head_size,
            "attention_multiplier": self.attention_multiplier or self.head_size**-0.5,
            "rope_scaling": self.rope_scaling and self.rope_scaling.as_dict(),
            "sliding_window": self.sliding_window or -1,
            "dense_ffn_hidden_size": self.dense_inner_size if self.mlp_only_layers else None,
            "query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_size,
        }
        options: dict[str, Any] = dict.fromkeys([*OPTION_KEYS, "moe_configs"])
        for key, (_, default) in self.family.options.items():
            # An empty list is unset, unless the default has blocks.
            is_listed = key in LAYER_KEYS
            options[key] = (list(values[key]) or (default and [])) if is_listed else values[key]
        if self.moe:
            moe = replace(
                self.moe, shared_ffn_hidden_size=self.moe.shared_size(self.ffn_hidden_size)
            )
            keys = *ROUTER_KEYS, *self.family.moe_keys
            options["moe_configs"] = {key: getattr(moe, key) for key in keys}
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
        latent = self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or latent or self.hidden_size // self.num_attention_heads

    @property
    def heads_fill_width(self) -> bool:
        return self.num_attention_heads * self.head_size == self.hidden_size

    @property
    def dense_inner_size(self) -> int:
        return self.dense_ffn_hidden_size or self.family.default_inner_size(self.hidden_size)

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.family.rms_norm, self.norm_epsilon)

    @property
    def rope(self) -> RopeSpec | None:
        """That of a block with RoPE and without a window."""
        return rope_of(self, is_local=False)

    @property
    def first_reusing_layer(self) -> int:
        return self.num_layers - (self.num_kv_shared_layers or 0)

    @cached_property
    def key_sources(self) -> dict[int | None, int]:
        """By window, the last block with keys and values of its own, if later ones reuse them."""
        if not self.num_kv_shared_layers:
            return {}
        first = max(self.first_reusing_layer, 0)
        windows = set(map(self.window_of, range(first, listable(self.num_layers))))
        return {self.window_of(x): x for x in range(first) if self.window_of(x) in windows}

    def window_of(self, index: int) -> int | None:
        return None if index in self.full_attention_layers else self.sliding_window

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5 if self.family.scales_embedding else self.embedding_multiplier

    @property
    def stream_width(self) -> int:
        return self.hidden_size + self.num_layers * self.hidden_size_per_layer_input

    @property
    def context_length(self) -> int:
        """The longest sequence. A config.json that scales RoPE often keeps its old positions."""
        positions, scaling = self.max_position_embeddings, self.rope_scaling
        if not scaling or (self.family.counts_scaled_positions and scaling.rope_type == "linear"):
            return positions
        return scaling.stretched(positions)

    def block_spec(self, index: int) -> BlockSpec:
        return block_of(self, index)

    def embedding_tensors(self) -> Tensors:
        is_tied = self.tie_word_embeddings and self.num_classes is None
        tables = {"words": replace(self._vocabulary(WORDS), tied=is_tied)}
        if self.rope is None:
            shape, std = (self.max_position_embeddings, self.hidden_size), self.initializer_range
            tables["positions"] = TensorSpec(POSITIONS, shape, "embedding", std, axes=_TABLE)
        trained = not self.freezes_embedding
        tables |= self._layer_embedding() if self.hidden_size_per_layer_input else {}
        return self._with_lora({key: replace(x, trained=trained) for key, x in tables.items()})

    def block_tensors(self, index: int) -> Tensors:
        return self._with_lora(self.block_spec(index).tensors(f"{BLOCKS}.{index}"))

    def head_tensors(self) -> Tensors:
        tensors = {"norm": self.norm.tensor("gpt.decoder.norm", self.hidden_size)}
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

    def most_tokens(self) -> int:
        return self.context_length

    def adapted(self, lora: LoraSpec) -> "TransformerSpec":
        return replace(self, lora=lora)

    def padded_vocabulary(self, mp: int) -> int:
        return mp * self._vocabulary(WORDS).shard_length(mp)

    def with_blocks(self, kept: Sequence[int]) -> "TransformerSpec":
        """Only these, in order. Each stays of its kind."""
        lists: dict[str, Any] = {
            key: tuple(new for new, old in enumerate(kept) if old in getattr(self, key))
            for key in LAYER_KEYS
        }
        reusing = self.num_kv_shared_layers and sum(x >= self.first_reusing_layer for x in kept)
        return replace(self, num_layers=len(kept), num_kv_shared_layers=reusing, **lists)

    def shrunk(self, chunks: int) -> "TransformerSpec":
        return shrunk_transformer(self, chunks)

    def _borders(self) -> Sequence[int]:
        listed = {index for key in LAYER_KEYS for index in getattr(self, key)}
        listed.update(self.key_sources.values())
        borders = {0, self.first_reusing_layer, *listed, *(index + 1 for index in listed)}
        return sorted(index for index in borders if index < self.num_layers)

    def _kind_of(self, index: int) -> BlockSpec:
        return self.block_spec(index)

    def _within_branches(self, kind: BlockKind, value_bytes: int, on_gpu: bool) -> Activations:
        how = value_bytes, on_gpu, bool(self.lora)
        return sum((branch.activations(*how) for branch in kind.block.branches), Activations())

    def _layer_embedding(self) -> Tensors:
        name, width = f"{EMBEDDINGS}.layer_projection.weight", self.stream_width - self.hidden_size
        size, std = self.hidden_size_per_layer_input, self.initializer_range
        words, shape = self._vocabulary(LAYER_WORDS), (self.hidden_size, width)
        return {
            "layer_words": replace(words, shape=(self.vocab_size, width), axes=(None, "blocks")),
            "layer_projection": TensorSpec(name, shape, "mlp", std, axes=("width", "blocks")),
            "layer_norm": self.norm.tensor(f"{EMBEDDINGS}.layer_norm", size, None),
        }

    def _vocabulary(self, name: str) -> TensorSpec:
        shape, unit = (self.vocab_size, self.hidden_size), self.vocab_size_divisible_unit
        std = self.initializer_range
        return TensorSpec(name, shape, "vocabulary", std, 0, pad_to=unit, axes=_TABLE)

    def _with_lora(self, tensors: Tensors) -> Tensors:
        """Under LoRA these are frozen, and the targets among them get factors."""
        if not (lora := self.lora):
            return tensors
        return {
            key: tensor
            if lora.trains_vocabulary and tensor.name in (WORDS, HEAD)
            else replace(
                tensor,
                trained=False,
                origin=Origin.FROZEN_BASE,
                lora=lora if tensor.target in lora.targets else None,
            )
            for key, tensor in tensors.items()
        }
