"""How another format names and arranges our tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Layers = Mapping[str, str | tuple[str, ...]]
# A block's matrices, as `Model.lora.targets` names them, and its routers.
MATRICES = ("qkv_proj", "out_proj", "linear1", "linear2", "router", "shared_gate")


@dataclass(frozen=True)
class Naming:
    # Their name for each of our layers, with {} for the block's number. The default is our own.
    # Where two mixers have a layer of one name, its module may come first: `linear_attn.out_proj`.
    # A tuple names the parts of a fused layer: Q, K and V, gate and up, or its `TensorSpec.parts`.
    # Each then has all its heads together, and parts with one name lie side by side in it.
    # The experts' layers are `experts.linear1` and so on. A second {} is an expert's number;
    # without it, the experts are stacked.
    layers: Layers
    transposed: tuple[str, ...] = ()  # the layers whose weight is the transpose of ours
    prefix: str = ""  # of all layers but a head; some files leave it out
    ignored: str = "(?!)"  # a pattern for their buffers that hold no weights
    bare: tuple[str, ...] = ()  # the layers whose weight has no ending, and whose bias has _bias
    interleaved: tuple[str, ...] = ()  # the fused layers whose parts alternate, column by column
    rows: tuple[str, ...] = ()  # the vectors that are stored as a matrix of one row
    norm_offset: float = 0.0  # their norms multiply by this plus the weight
    plain_norms: tuple[str, ...] = ()  # those that have no offset
    filters_have_inputs: bool = False  # [channels, 1, taps] in place of [channels, taps]
    exact: tuple[str, ...] = ()  # the layers that are published in float32 among 16-bit ones
    stacks_experts: bool = False  # it is published with the names of `in_transformers`
    # The layers that transformers 5 renames as it loads them. It also fuses the experts.
    in_memory: Layers = field(default_factory=dict)

    def extended(self, layers: Layers, **changes: Any) -> "Naming":
        return replace(self, layers={**self.layers, **layers}, **changes)

    def in_transformers(self) -> "Naming":
        """Version 5 has two stacks for a block's experts, in a module beside the router."""
        naming = self.extended(self.in_memory)
        router, keys = naming.layers.get("router"), ("experts.linear1", "experts.linear2")
        if not isinstance(router, str) or keys[0] in self.bare:
            return naming
        experts = router.rpartition(".")[0] + ".experts"
        stacks = (f"{experts}.gate_up_proj",) * 2, f"{experts}.down_proj"
        return naming.extended(dict(zip(keys, stacks, strict=True)), bare=(*self.bare, *keys))


@dataclass(frozen=True)
class Multimodal:
    """A model with the family's as its text tower. Its config.json has that in `text_config`."""

    model_type: str
    towers: Mapping[str, str]  # the other modules, each with what a message calls it
    text: str = "language_model"  # the text tower's module

    @property
    def prefix(self) -> str:
        """Of the text tower's layers in transformers' memory, in place of `Naming.prefix`."""
        return f"model.{self.text}."

    def text_name(self, name: str) -> str:
        """Without any prefix. Published files nest the modules otherwise than transformers does."""
        return re.sub(rf"^(model\.)?{self.text}\.(model\.)?", "", name)
