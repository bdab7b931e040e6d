"""From a GGUF file's keys and tensors to a spec: the reverse of gguf_metadata.py."""

import math
from collections.abc import Iterator, Mapping

from gguf import ExpertGatingFuncType as Gating

from fleetx.checkpoint.formats.arrays import Array
from fleetx.checkpoint.formats.config_json import checked_spec, read_sizes
from fleetx.checkpoint.formats.gguf_limits import COUNTS
from fleetx.checkpoint.formats.gguf_rope import count_turned, read_scaling
from fleetx.checkpoint.formats.gguf_tensors import EMBEDDING, OUTPUT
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
    *("full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"),
)
_FUSED = {  # the layers whose rows the converter may join in one tensor
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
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


def members_of(name: str) -> list[str]:
    """The tensors that one of this name may stand for."""
    layer, _, ending = name.rpartition(".")
    block, _, layer = layer.rpartition(".")
    return [f"{block}.{member}.{ending}" for member in _FUSED.get(layer, ())]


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
        self._names = {*tensors, *(member for name in tensors for member in members_of(name))}
        self._blocks = count_blocks(header)[0]
        self._ours: Json = {}

    def spec(self, vocab_size: int) -> TransformerSpec:
        keys, family, theirs, ours = self._keys, self._family, self._theirs, self._ours
        inner_sizes = keys.each("feed_forward_length", 0)
        sizes = {
            "vocab_size": vocab_size,
            "hidden_size": keys.get("embedding_length", int),
            "num_layers": self._blocks,
            "num_attention_heads": keys.get("attention.head_count", int),
            "ffn_hidden_size": keys.get("expert_feed_forward_length", int, 0) or inner_sizes[0],
            "max_position_embeddings": keys.get("context_length", int),
        }
        ours |= read_sizes(keys.path, sizes)
        epsilon = "layer_norm_rms_epsilon" if family.rms_norm else "layer_norm_epsilon"
        ours["norm_epsilon"] = keys.get(f"attention.{epsilon}", float)
        ours["tie_word_embeddings"] = OUTPUT not in self._tensors
        for key, their_key in theirs.numbers.items():
            ours[key] = keys.get(their_key, float, None) or None
        for key in COUNTS.keys() & family.options.keys():
            ours[key] = keys.get(COUNTS[key], int, 0)
        self._set("use_double_wide_mlp", inner_sizes[-1] != inner_sizes[0], False)
        self._read_windows()
        self._read_heads()
        self._read_linear_attention()
        self._read_optional_tensors()
        self._read_experts(inner_sizes[0])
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
        size, value_size = (keys.get(f"attention.{x}_length", int, usual) for x in ("key", "value"))
        by_block = keys.each("attention.head_count_kv", heads)
        by_block = by_block * self._blocks if len(by_block) == 1 else by_block[: self._blocks]
        self._set("conv_layers", [index for index, count in enumerate(by_block) if not count], [])
        if "kv_lora_rank" in self._family.options:
            turned = keys.get("rope.dimension_count", int)
            ours["kv_lora_rank"] = keys.get("attention.kv_lora_rank", int)
            ours["q_lora_rank"] = keys.get("attention.q_lora_rank", int, 0) or None
            ours["qk_rope_head_dim"] = turned
            ours["qk_nope_head_dim"] = keys.get("attention.key_length_mla", int, size) - turned
            ours["v_head_dim"] = keys.get("attention.value_length_mla", int, value_size)
            size = turned
        elif self._theirs.lists_windows:
            self._read_two_kinds_of_heads(by_block, size)
        else:  # if other blocks have other counts, their tensors will not fit
            self._set("num_key_value_heads", max(by_block) or heads, heads)
            self._set("head_dim", size, usual)
        if size < 1:
            raise keys.refusal("attention.key_length")
        if "rope_theta" in self._family.options:
            self._read_rope(size)

    def _read_two_kinds_of_heads(self, key_heads: list[int], global_size: int) -> None:
        keys, ours = self._keys, self._ours
        size = ours["head_dim"] = keys.get("attention.key_length_swa", int)
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if keys.get(key, int, size) != size:
                raise keys.refusal(key, f"it must be {size}")
        full = ours.get("full_attention_layers") or range(self._blocks)
        counts = {index in full: count for index, count in enumerate(key_heads)}
        usual = ours["num_key_value_heads"] = counts.get(False, key_heads[0])
        ours["num_global_key_value_heads"] = None if counts.get(True) == usual else counts.get(True)
        ours["global_head_dim"] = global_size
        is_own = full[0] < self._blocks - ours["num_kv_shared_layers"]
        ours["attention_k_eq_v"] = is_own and f"blk.{full[0]}.attn_v.weight" not in self._names

    def _read_linear_attention(self) -> None:
        if "linear_attention_layers" not in self._family.options:
            return
        ours, blocks = self._ours, range(self._blocks)
        ours["linear_attention_layers"] = [n for n in blocks if f"blk.{n}.ssm_a" in self._tensors]
        heads = max(ours["linear_num_value_heads"], 1)
        ours["linear_value_head_dim"] = self._keys.get("ssm.inner_size", int) // heads

    def _read_rope(self, head_size: int) -> None:
        keys, ours = self._keys, self._ours
        paired = turned = keys.get("rope.dimension_count", int, head_size)
        tables = self._tensors
        if self._family.proportional_rope:
            if paired != head_size:
                raise keys.refusal("rope.dimension_count", f"it must be {head_size}")
            turned, tables = count_turned(keys, tables, paired), {}
        share = turned / head_size
        share = share if int(head_size * share) == turned else math.nextafter(share, 1)
        self._set("partial_rotary_factor", share, 1)
        theta = ours["rope_theta"] = keys.get("rope.freq_base", float, 1e4)
        if local := keys.get("rope.freq_base_swa", float, None):
            self._set("sliding_rope_theta", local, theta)
        ours["rope_scaling"] = read_scaling(keys, tables, ours, paired)
        is_off = not keys.get("rope.scaling.finetuned", bool, True) and self._theirs.has_rope_switch
        if flags := keys.listed("attention.rope_pattern", bool, [False] * self._blocks * is_off):
            self._set("nope_layers", [index for index, has in enumerate(flags) if not has], [])

    def _read_optional_tensors(self) -> None:
        """Where an option brings tensors, they tell whether it is on."""
        family, layers = self._family, self._theirs.naming.layers
        signs = {key: (biased[0], "bias") for key, biased in family.biases.items()}
        for key, (layer, kind) in (signs | {"use_qk_norm": ("q_norm", "weight")}).items():
            name = layers[layer] if isinstance(layers[layer], str) else layers[layer][0]
            if key in family.options:
                self._ours[key] = f"{str(name).format(0)}.{kind}" in self._names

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
        layer = str(theirs.naming.layers["shared.linear2"])
        shared = (self._tensors.get(f"{layer.format(n)}.weight") for n in blocks)
        size = next((tensor.shape[-1] for tensor in shared if tensor), 0)
        moe["num_shared_experts"] = size // ours["ffn_hidden_size"]
        moe["shared_ffn_hidden_size"] = size or None
        ours["moe_configs"] = {key: moe[key] for key in family.moe_keys}
        self._set("mlp_only_layers", dense, [])
        self._set("dense_ffn_hidden_size", dense_size if dense else None, None)
