"""A family is a preset of the one transformer, with other formats' names for its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fleetx.spec.block import MoeSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.naming import Multimodal, Naming
from fleetx.spec.rope import ROPE_KEYS

Json = dict[str, Any]


class Setting(NamedTuple):
    theirs: str  # its key in config.json
    default: Any = None  # for a list of blocks, a function of their number


class Spelling(NamedTuple):
    """For options that config.json spells otherwise than by one key each.

    Both functions raise an InputError for what the other side cannot express.
    """

    read: Callable[[Json, int], Json]  # our keys, from config.json and the number of blocks
    write: Callable[[Json], Json]  # its keys from ours; one that is `...` is left out
    frees: tuple[str, ...] = ()  # the keys that it reads, and other families must leave alone


@dataclass(frozen=True, eq=False)
class Family:
    title: str  # for messages
    model_type: str  # in config.json, and in `Model.architecture`
    language_model_class: str
    classifier_class: str  # empty where transformers has none
    sizes: Mapping[str, Setting]  # by our keys
    options: Mapping[str, Setting]  # the further `Model` keys that it has
    naming: Naming
    llama_cpp: LlamaCpp
    constants: Json = field(default_factory=dict)  # its values for other families' options
    fixed: Mapping[str, list[Any]] = field(default_factory=dict)  # their keys that we cannot vary
    assumed: Json = field(default_factory=dict)  # transformers' defaults, where ours differ
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for their keys
    spellings: tuple[Spelling, ...] = ()
    rope_types: Mapping[str, str] = field(default_factory=lambda: {x: x for x in ROPE_KEYS})

    # About its published files. A relative inherits none of these five.
    other_types: tuple[str, ...] = ()  # values of `model_type` that mean the same
    multimodal: Multimodal | None = None
    paddle_naming: Naming | None = None  # its makers' own; the prefix tells it from `naming`
    # A pattern for the tensors of the multi-token prediction head {head}, which follows the blocks
    # as number {block}.
    prediction_heads: str = ""
    heads_divide_width: bool = False  # transformers insists on that, even with a head_dim

    heads_key: str = "num_nextn_predict_layers"  # in config.json, the number of prediction heads
    counts_scaled_positions: bool = False  # max_position_embeddings includes a linear scaling
    rms_norm: bool = False  # else LayerNorm
    pre_norms: bool = True
    post_norms: bool = False
    gated_mlp: bool = False
    qk_norm_across_heads: bool = False
    sinks: bool = False
    gates_attention: bool = False  # by the sigmoid of a further projection
    norms_values: bool = False  # attention's, without weights
    proportional_rope: bool = False  # see `RopeSpec`; blocks with a window then turn all channels
    layer_scalars: bool = False  # see `BlockSpec.has_scalar`
    scales_embedding: bool = False  # by the root of the width
    biased: tuple[str, ...] = ()  # the linear layers that always have a bias
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those that options add

    dropout: float = 0.0  # the default
    # By the fields of `Regularization`, with transformers' defaults.
    regularization: Mapping[str, Setting] = field(default_factory=dict)
    moe: MoeSpec | None = None  # the default
    moe_keys: Mapping[str, str] = field(default_factory=dict)  # in config.json; others are fixed
    may_be_dense: bool = False  # it has experts only with `moe_configs`
    stores_empty_shared: bool = False  # without shared experts, transformers has an MLP of width 0

    def default_inner_size(self, width: int) -> int:
        """A gated MLP has three matrices, so with 8/3 it has as many weights as a plain one."""
        return -(-width * 8 // (3 * 64)) * 64 if self.gated_mlp else 4 * width

    def derive(
        self,
        title: str,
        model_type: str,
        classes: str,
        *,
        has_classifier: bool = True,
        shape: tuple[int, ...] = (),
        defaults: Json | None = None,
        without: tuple[str, ...] = (),
        **changes: Any,
    ) -> "Family":
        """A relative. Its mappings extend this family's, and its other fields replace them.

        `classes` starts the names of transformers' classes. `shape` has transformers' defaults for
        the vocabulary, width, blocks, heads, MLP and positions. `defaults` are new ones for
        inherited options, and `without` lists the options that it lacks.
        """
        for name in ("sizes", "options", "constants", "fixed", "assumed", "aliases", "biases"):
            changes[name] = {**getattr(self, name), **changes.get(name, {})}
        sizes = dict(zip(self.sizes, shape, strict=True)) if shape else {}
        for key, default in (sizes | (defaults or {})).items():
            settings = changes["sizes" if key in changes["sizes"] else "options"]
            settings[key] = Setting(settings[key].theirs, default)
        for key in without:
            del changes["options"][key]
        own: Json = {
            "language_model_class": f"{classes}ForCausalLM",
            "classifier_class": f"{classes}ForSequenceClassification" if has_classifier else "",
            "other_types": (),
            "multimodal": None,
            "paddle_naming": None,
            "prediction_heads": "",
            "heads_divide_width": False,
        }
        return replace(self, title=title, model_type=model_type, **own | changes)
