"""The tiny models of each family, and more at the edges of what llama.cpp can run."""

import copy

import gguf
import torch

from tests.families import CONV, FULL, GROUPS, K_EQ_V, LINEAR, LONGROPE, MODELS, SLIDING
from tests.peers import GRANITE, LLAMA3, YARN, random_model

_LINEAR = {"rope_type": "linear", "factor": 3.0}
_LONGROPE = LONGROPE | {"factor": 4.0, "original_max_position_embeddings": 8}
_TIED = {"tie_word_embeddings": True}
_UNTRUNCATED = YARN | {"truncate": False, "original_max_position_embeddings": 24}
_PLAIN_QUERIES = {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 14}
_EDGES = {
    "llama with its own ramp": ("llama", {"rope_scaling": _UNTRUNCATED | {"beta_fast": 2.0}}),
    "llama with longrope": ("llama", {"head_dim": 4, "rope_scaling": _LONGROPE}),
    "qwen2 as llama": ("qwen2", {"head_dim": 10, "rope_scaling": LLAMA3}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "qwen3 with llama3": ("qwen3", {"rope_scaling": LLAMA3}),
    "qwen3 with its own ramp": ("qwen3", {"rope_scaling": YARN | {"beta_slow": 0.001}}),
    "qwen3 with its own factor": ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    "granite with llama3": ("granite", GRANITE | {"rope_scaling": LLAMA3}),
    "ernie4_5_moe without shared": ("ernie4_5_moe", {"moe_num_shared_experts": 0, "head_dim": 8}),
    "smollm3 with rope everywhere": ("smollm3", {"no_rope_layer_interval": 9, "mlp_bias": True}),
    "smollm3 with yarn": ("smollm3", {"num_hidden_layers": 5, "rope_scaling": YARN, "head_dim": 8}),
    "phi3 with partial rope": ("phi3", {"hidden_size": 32, "partial_rotary_factor": 0.5}),
    "gemma3_text with two ropes": (
        "gemma3_text",
        MODELS["gemma3_text scaled"][1] | {"layer_types": [SLIDING, FULL], "attention_bias": False},
    ),
    "gemma3_text with yarn": ("gemma3_text", {"num_hidden_layers": 7, "rope_scaling": YARN}),
    "gemma3_text with its own factor": (
        "gemma3_text",
        {"num_hidden_layers": 6, "rope_scaling": YARN | {"attention_factor": 1.4}},
    ),
    "gemma3_text all local": ("gemma3_text", {}),
    "gemma3_text all global": ("gemma3_text", {"layer_types": [FULL] * 2, "rope_scaling": _LINEAR}),
    "gemma3_text of 62 blocks": ("gemma3_text", {"num_hidden_layers": 62}),
    "olmo2 tied": ("olmo2", _TIED),
    "olmo2 with a head_dim": ("olmo2", {"head_dim": 8}),
    "olmo3 with two bases": (
        "olmo3",
        {"rope_parameters": {FULL: {"rope_theta": 20.0}, SLIDING: {"rope_theta": 9.0}}},
    ),
    "qwen2_moe tied": ("qwen2_moe", _TIED | {"qkv_bias": False}),
    "glm4_moe with all groups": ("glm4_moe", GROUPS | {"topk_group": 4, "norm_topk_prob": False}),
    "glm4_moe without shared": ("glm4_moe", {"n_shared_experts": 0}),
    "deepseek_v3 without biases": (
        "deepseek_v3",
        _PLAIN_QUERIES | {"rms_norm_eps": 0.1, "norm_topk_prob": False, "rope_scaling": _LINEAR},
    ),
    "deepseek_v3 with its own scales": (
        "deepseek_v3",
        {
            "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
            "rope_interleave": False,
            "rms_norm_eps": 1e-12,
        },
    ),
    "deepseek_v3 of 27 blocks": ("deepseek_v3", {"num_hidden_layers": 27}),
    "gpt_oss truncated": ("gpt_oss", {"rope_parameters": YARN, "num_hidden_layers": 3}),
    "gpt_oss plain": (
        "gpt_oss",
        _TIED | {"attention_bias": False, "layer_types": [FULL] * 2, "rope_parameters": _LINEAR},
    ),
    "qwen3_5 with three values to a key": (
        "qwen3_5_text",
        {
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_conv_kernel_dim": 3,
            "num_hidden_layers": 4,
            "full_attention_interval": 3,
            "rope_parameters": YARN | {"rope_theta": 20.0, "partial_rotary_factor": 0.5},
        },
    ),
    "qwen3_5 without attention": ("qwen3_5_text", {"layer_types": [LINEAR] * 2}),
    "qwen3_5 with attention first": ("qwen3_5_text", {"layer_types": [FULL, LINEAR]}),
    "lfm2 with attention first": (
        "lfm2",
        {"layer_types": [FULL, CONV], "conv_L_cache": 4, "tie_word_embeddings": False},
    ),
    "qwen3_next as published": ("qwen3_next", {}),
    "lfm2_moe unscaled": ("lfm2_moe", {}),
    "gemma4_unified_text scaled": (
        "gemma4_unified_text",
        K_EQ_V
        | {
            "tie_word_embeddings": False,
            "rope_parameters": {
                FULL: {"rope_type": "proportional", "rope_theta": 50.0, "factor": 3.0}
                | {"partial_rotary_factor": 0.5},
                SLIDING: {"rope_type": "default", "rope_theta": 9.0},
            },
        },
    ),
    "gemma4_text all global": ("gemma4_text", {"layer_types": [FULL] * 2}),
    "gemma4_text reusing the first keys": (
        "gemma4_text",
        {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL], "num_kv_shared_layers": 1},
    ),
}
ALL = MODELS | _EDGES
# With a part of the message.
REFUSED = {
    "gelu gate": "llama cannot have the activation gelu_new",
    "untied gpt2": "the activation relu",
    "exact gelu": "the activation gelu;",
    "qwen3 with an early window": "attention_bias",
    "qwen3 with biases": "qwen3 cannot have attention_bias; convert it to hf",
    "qwen3 with llama3": "the rope_scaling llama3",
    "qwen3 with its own ramp": "beta_slow",
    "qwen3_moe": "norm_topk_prob false in place of true",
    "dense": "mlp_only_layers",
    "ernie4_5_moe at intervals": "mlp_only_layers [0, 2, 4, 5] in place of [0, 1, 2, 3]",
    "smollm3 with windows": "mlp_bias or nope_layers",
    "gemma3_text scaled": "full_attention_layers other than the last of every so many blocks or",
    "gemma3_text with its own factor": "attention_factor",
    "gemma3_text all local": "a sliding_window in every block",
    "olmo2 with a head_dim": "head_dim",
    "olmo3 with biases": "attention_bias",
    "olmo3 with two bases": "sliding_rope_theta 9.0 in place of 20.0",
    "qwen2_moe with a dense block": "mlp_only_layers or norm_topk_prob",
    "glm4_moe without shared": "num_shared_experts 0",
    "deepseek_v3 with plain queries": "attention_bias",
    "deepseek_v3 of 27 blocks": "q_lora_rank",
    "gpt_oss clamped early": "swiglu_alpha 1.2 in place of 1.702 or swiglu_limit 0.8",
    "qwen3_5 with uneven heads": "attention_bias or linear_value_head_dim 10 in place of 6",
    "qwen3_5 with attention first": "linear_attention_layers other than all but the last of",
    "qwen3_next with a dense block": "mlp_only_layers or norm_topk_prob false",
    "qwen3_5 without attention": "a model without an attention block",
    "gemma4_text all global": "full attention in every block",
    "lfm2 with biases": "conv_bias",
    "lfm2_moe": "routed_scaling_factor 1.5 in place of 1.0",
    "gemma4_unified_text": "attention_bias",
    "gemma4_text reusing the first keys": "num_kv_shared_layers unless they follow a block with",
}
# These need --allow-differences.
DIFFERENT = {
    **dict.fromkeys(["mistral", "mixtral", "phi3", "qwen2 with a late window"], "the window's 5"),
    **dict.fromkeys(["phi3 with partial longrope", "llama with longrope"], "would get long_factor"),
    "gpt_oss": "truncate false",
    "qwen3_next": "norm_epsilon 0.001 in place of 1e-06",
}
RUNNABLE = [name for name in ALL if name not in REFUSED | DIFFERENT]
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank")
_WIDTHS += ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
_WIDTHS += ("linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size")


def save(name, wide=False, **more):
    """In the folder `hf`. It writes only ASCII. If it is `wide`, q8_0 fits most of its rows."""
    kind, options = ALL[name]
    widths = dict.fromkeys(_WIDTHS, 32) if wide else {}
    if wide and kind == "gemma4_text":
        widths |= {"head_dim": 8, "hidden_size_per_layer_input": 32}
    peer = random_model(kind, **copy.deepcopy(options | widths | more))
    with torch.no_grad():
        peer.lm_head.weight[128:] = 0
        for matrix in (x for x in peer.model.layers.parameters() if x.ndim > 1) if wide else ():
            matrix *= 0.4  # so that the blocks do not amplify rounding errors
    peer.save_pretrained("hf")
    return peer


def rewrite(target, keys=None, types=None, change=dict, **options):
    """Copies model.gguf with the gguf package. `types` gives each matrix's, from its name, and
    `change` makes other float32 arrays from its own."""
    reader = gguf.GGUFReader("model.gguf")
    fields = {x: field for x, field in reader.fields.items() if not x.startswith("GGUF.")}
    values = {name: field.contents() for name, field in fields.items()} | (keys or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for name, value in values.items():
        kinds = fields[name].types if name in fields.keys() - (keys or {}) else None
        if value is not None:
            writer.add_key_value(name, value, *kinds or [gguf.GGUFValueType.get_type(value)])
    for name, array in change({x.name: x.data for x in reader.tensors}).items():
        is_matrix = array.ndim > 1 and "conv" not in name
        kind = types(name) if types and is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
