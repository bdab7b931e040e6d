"""A family is a preset of the one transformer, with other formats' names for its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fleetx.spec.block import MoeSpec

Json = dict[str, Any]


class Setting(NamedTuple):
    theirs: str  # its key in config.json
    default: Any


@dataclass(frozen=True)
class Naming:
    """How another format names and arranges our tensors."""

    # Their name for each of our layers, with {} for the block's number. The default is our own.
    # A tuple names the parts of a fused layer: Q, K and V, or gate and up. Parts with one name lie
    # side by side in it. The experts' layers are `experts.linear1` and so on. A second {} is an
    # expert's number; without it, the experts are stacked.
    layers: Mapping[str, str | tuple[str, ...]]
    transposed: tuple[str, ...] = ()  # the layers whose weight is the transpose of ours
    prefix: str = ""  # of all layers but a head; some files leave it out
    ignored: str = "(?!)"  # a pattern for their buffers that hold no weights


@dataclass(frozen=True)
class LlamaCpp:
    """The family in a GGUF file."""

    architecture: str
    layers: Mapping[str, str | tuple[str, ...]]  # as in `Naming`
    lacks: tuple[str, ...] = ()  # what it cannot run there; see `foreign.lacking`
    rotates_neighbours: bool = False  # its RoPE pairs channel 2i with 2i + 1
    numbers: Mapping[str, str] = field(default_factory=dict)  # its keys for further options


@dataclass(frozen=True, eq=False)
class Family:
    title: str  # for messages
    model_type: str  # in config.json, and in `Model.architecture`
    language_model_class: str
    classifier_class: str
    sizes: Mapping[str, Setting]  # by our keys
    options: Mapping[str, Setting]  # the further `Model` keys that it has
    fixed: Mapping[str, list[Any]]  # their settings that we cannot vary, and the values allowed
    naming: Naming
    llama_cpp: LlamaCpp
    rms_norm: bool = False  # else LayerNorm
    gated_mlp: bool = False
    qk_norm: bool = False
    biased: tuple[str, ...] = ()  # the linear layers that always have a bias
    dropout: float = 0.0  # the default
    # By the fields of `Regularization`, with transformers' defaults.
    regularization: Mapping[str, Setting] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for their keys
    moe: MoeSpec | None = None  # the default, if it always is one
    moe_keys: Mapping[str, str] = field(default_factory=dict)  # in config.json; others are fixed
    # For options that config.json spells otherwise than by one key each: ours from config.json and
    # the number of blocks, and its keys from ours. A key that is then `...` is left out.
    read_options: Callable[[Json, int], Json] = lambda *_: {}
    write_options: Callable[[Json], Json] = lambda _: {}

    def default_inner_size(self, width: int) -> int:
        """A gated MLP has three matrices, so with 8/3 it has as many weights as a plain one."""
        return -(-width * 8 // (3 * 64)) * 64 if self.gated_mlp else 4 * width
