"""From a GGUF file's keys and tensors to a spec: the reverse of gguf_metadata.py."""

import math
from collections.abc import Iterator, Mapping

from gguf import ExpertGatingFuncType as Gating

from fleetx.checkpoint.formats.arrays import Array
from fleetx.checkpoint.formats.config_json import checked_spec, read_sizes
from fleetx.checkpoint.formats.gguf_rope import read_scaling
from fleetx.checkpoint.formats.gguf_tensors import EMBEDDING, OUTPUT, naming_of
from fleetx.common.errors import InputError
from fleetx.common.gguf_header import Header, Keys
from fleetx.spec.families import FAMILIES, Family, Json
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.families.spellings import every
from fleetx.spec.transformer import TransformerSpec

# These change nothing, or the tensors tell the same.
_WITHOUT_EFFECT = (
    *("vocab_size", "pooling_type", "tensor_data_layout", "ssm.", "nextn_predict_layers"),
    *("expert_shared_", "leading_dense_block_count", "interleave_moe_layer_step", "block_count"),
)
_ROUTER_KEYS = {  # with llama.cpp's defaults
    "norm_topk_prob": ("expert_weights_norm", False),
    "routed_scaling_factor": ("expert_weights_scale", 1.0),
    "n_group": ("expert_group_count", 1),
    "topk_group": ("expert_group_used_count", 1),
}


def count_blocks(header: Header) -> tuple[int, int]:
    """Those of the model, and the multi-token prediction heads that follow them."""
    keys = header.keys(f"{_architecture(header)}.")
    heads = keys.get("nextn_predict_layers", int, 0)
    return keys.get("block_count", int) - heads, heads


def candidates(
    header: Header, tensors: Mapping[str, Array]
) -> list[tuple[TransformerSpec, LlamaCpp]]:
    """A spec of each family that the keys fit. One architecture serves several families."""
    if len(table := tensors[EMBEDDING].shape if EMBEDDING in tensors else ()) != 2:
        raise InputError(f"{header.path} lacks the matrix {EMBEDDING}")
    architecture, found, faults = _architecture(header), [], []
    has_experts = header.keys().get(f"{architecture}.expert_count", int, 0) > 0
    for name, family, theirs in _readers():
        fits = bool(family.moe) if has_experts else not family.moe or family.may_be_dense
        if name == architecture and fits:
            try:
                found.append((_Reading(header, tensors, family, theirs).spec(table[0]), theirs))
            except InputError as error:
                faults.append(error)
    if not found:
        raise faults[0] if faults else header.keys().refusal(f"{architecture}.expert_count")
    return found


def _architecture(header: Header) -> str:
    keys, known = header.keys("general."), dict.fromkeys(name for name, *_ in _readers())
    if keys.raw("type") == "adapter":
        raise InputError(
            f"{header.path} is an adapter for llama.cpp, and no model; name the run that trained it"
        )
    if (architecture := keys.get("architecture", str)) not in known:
        raise keys.refusal("architecture", f"the supported ones are {', '.join(known)}")
    return str(architecture)


def _readers() -> Iterator[tuple[str, Family, LlamaCpp]]:
    """Each architecture's name with its families, of which the usual ones come first."""
    for family in FAMILIES.values():
        names = family.llama_cpp.architecture, *family.llama_cpp.also_named
        yield from ((name, family, family.llama_cpp) for name in names)
    for family in FAMILIES.values():
        if other := family.llama_cpp.otherwise:
            yield other.architecture, family, other


class _Reading:
    """Of a file as one family's. A key that it does not ask for is refused."""

    def __init__(
        self, header: Header, tensors: Mapping[str, Array], family: Family, theirs: LlamaCpp
    ) -> None:
        self._keys: Keys = header.keys(f"{_architecture(header)}.")
        self._tensors, self._family, self._theirs = tensors, family, theirs
        self._blocks = count_blocks(header)[0]
        self._ours: Json = {}

    def spec(self, vocab_size: int) -> TransformerSpec:
        keys, family, theirs, ours = self._keys, self._family, self._theirs, self._ours
        inner_size = keys.get("feed_forward_length", int, 0)
        sizes = {
            "vocab_size": vocab_size,
            "hidden_size": keys.get("embedding_length", int),
            "num_layers": self._blocks,
            "num_attention_heads": keys.get("attention.head_count", int),
            "ffn_hidden_size": keys.get("expert_feed_forward_length", int, 0) or inner_size,
            "max_position_embeddings": keys.get("context_length", int),
        }
        ours |= read_sizes(keys.path, sizes)
        epsilon = "layer_norm_rms_epsilon" if family.rms_norm else "layer_norm_epsilon"
        ours["norm_epsilon"] = keys.get(f"attention.{epsilon}", float)
        ours["tie_word_embeddings"] = OUTPUT not in self._tensors
        for key, their_key in theirs.numbers.items():
            ours[key] = keys.get(their_key, float, None) or None
        self._read_heads()
        self._read_optional_tensors()
        self._read_windows()
        self._read_experts(inner_size)
        if keys.get("attention.causal", bool, True) is False:
            raise keys.refusal("attention.causal")
        for key in keys.unasked():
            if keys.raw(key) and not key.startswith(_WITHOUT_EFFECT):
                raise keys.refusal(key, f"fleetx's {family.title} has no such setting")
        return checked_spec(keys.path, self._what_it_fixes() | ours, family)

    def _set(self, key: str, value: object, off: object) -> None:
        """A family that lacks the option has it off."""
        if key in self._family.options:
            self._ours[key] = value
        elif value != off:
            raise InputError(
                f"{self._keys.path} has {key} {value}, which fleetx's {self._family.title} lacks"
            )

    def _what_it_fixes(self) -> Json:
        """The options that llama.cpp has in its code."""
        family, theirs = self._family, self._theirs
        spec = checked_spec(self._keys.path, self._ours, family)
        fixed = {key: x(spec) if callable(x) else x for key, x in theirs.fixed.items()}
        fixed["query_pre_attn_scalar"] = round(theirs.score_scale(spec) ** -2)
        return {key: value for key, value in fixed.items() if key in family.options}

    def _read_heads(self) -> None:
        keys, ours = self._keys, self._ours
        heads = ours["num_attention_heads"]
        usual = ours["hidden_size"] // heads
        key_heads = keys.get("attention.head_count_kv", int, heads)
        size, value_size = (keys.get(f"attention.{x}_length", int, usual) for x in ("key", "value"))
        if "kv_lora_rank" in self._family.options:
            turned = keys.get("rope.dimension_count", int)
            ours["kv_lora_rank"] = keys.get("attention.kv_lora_rank", int)
            ours["q_lora_rank"] = keys.get("attention.q_lora_rank", int, 0) or None
            ours["qk_rope_head_dim"] = turned
            ours["qk_nope_head_dim"] = keys.get("attention.key_length_mla", int, size) - turned
            ours["v_head_dim"] = keys.get("attention.value_length_mla", int, value_size)
            size = turned
        else:
            self._set("num_key_value_heads", key_heads, heads)
            self._set("head_dim", size, usual)
        if size < 1:
            raise keys.refusal("attention.key_length")
        if "rope_theta" in self._family.options:
            self._read_rope(size)

    def _read_rope(self, head_size: int) -> None:
        keys, ours = self._keys, self._ours
        turned = keys.get("rope.dimension_count", int, head_size)
        share = turned / head_size
        share = share if int(head_size * share) == turned else math.nextafter(share, 1)
        self._set("partial_rotary_factor", share, 1)
        theta = ours["rope_theta"] = keys.get("rope.freq_base", float, 1e4)
        if local := keys.get("rope.freq_base_swa", float, None):
            self._set("sliding_rope_theta", local, theta)
        ours["rope_scaling"] = read_scaling(keys, self._tensors, ours, turned)
        is_off = not keys.get("rope.scaling.finetuned", bool, True) and self._theirs.has_rope_switch
        if flags := keys.listed("attention.rope_pattern", bool, [False] * self._blocks * is_off):
            self._set("nope_layers", [index for index, has in enumerate(flags) if not has], [])

    def _read_optional_tensors(self) -> None:
        """Where an option brings tensors, they tell whether it is on."""
        family, layers = self._family, naming_of(self._theirs).layers
        signs = {key: (biased[0], "bias") for key, biased in family.biases.items()}
        for key, (layer, kind) in (signs | {"use_qk_norm": ("q_norm", "weight")}).items():
            name = layers[layer] if isinstance(layers[layer], str) else layers[layer][0]
            if key in family.options:
                self._ours[key] = f"{str(name).format(0)}.{kind}" in self._tensors

    def _read_windows(self) -> None:
        keys, theirs, pattern_key = self._keys, self._theirs, "attention.sliding_window_pattern"
        window, full = keys.get("attention.sliding_window", int, 0), None
        if isinstance(keys.raw(pattern_key), list):
            full = [index for index, slides in enumerate(keys.raw(pattern_key)) if not slides]
        elif period := keys.get(pattern_key, int, 0):
            full = list(every(period)(self._blocks))
        # Elsewhere, the blocks with a window may also have another RoPE.
        may_be_idle = theirs.needs_window or not theirs.has_windows
        is_idle = may_be_idle and window >= self._ours["max_position_embeddings"]
        if not window or is_idle or len(full or ()) == self._blocks:
            self._set("sliding_window", -1, -1)
        else:
            self._set("sliding_window", window, -1)
            self._set("full_attention_layers", full, None)

    def _read_experts(self, dense_size: int) -> None:
        keys, family, theirs, ours = self._keys, self._family, self._theirs, self._ours
        count, top_k = keys.get("expert_count", int, 0), keys.get("expert_used_count", int, 0)
        if not (count and family.moe):
            return
        gating = Gating.SIGMOID if family.moe.is_sigmoid else Gating.SOFTMAX
        if keys.get("expert_gating_func", int, 0) not in (0, gating):
            raise keys.refusal("expert_gating_func", f"{family.title} has {gating.name.lower()}")
        moe: Json = {"num_experts": count, "top_k": top_k}
        for key, (their_key, default) in _ROUTER_KEYS.items():
            stated = keys.get(their_key, type(default), default) or default
            usual = True if key == "norm_topk_prob" else default
            moe[key] = stated if key in theirs.takes else theirs.fixed.get(key, usual)
        blocks = range(self._blocks)
        dense = [n for n in blocks if f"blk.{n}.ffn_gate_inp.weight" not in self._tensors]
        shared = (self._tensors.get(f"blk.{n}.ffn_down_shexp.weight") for n in blocks)
        size = next((tensor.shape[-1] for tensor in shared if tensor), 0)
        moe["num_shared_experts"] = size // ours["ffn_hidden_size"]
        moe["shared_ffn_hidden_size"] = size or None
        ours["moe_configs"] = {key: moe[key] for key in family.moe_keys}
        self._set("mlp_only_layers", dense, [])
        self._set("dense_ffn_hidden_size", dense_size if dense else None, None)
