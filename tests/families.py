"""Tiny models of each family, with its usual and its uncommon settings."""

import json

from tests.peers import GRANITE, LLAMA3, YARN, random_model

FULL, SLIDING = "full_attention", "sliding_attention"
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5}
# Of six blocks, only 1 and 5 have experts.
DENSE = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
LINEAR, CONV = "linear_attention", "conv"
UNEVEN = {"linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_conv_kernel_dim": 3}
UNEVEN |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
# As in Gemma 4's E2B, and in its 26B-A4B.
REUSING = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
REUSING |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "layer_types": [SLIDING, FULL]}
BESIDE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
BESIDE |= {"moe_intermediate_size": 12}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "one key head of its own size": ("llama", {"num_key_value_heads": 1, "head_dim": 14}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "gelu gate": ("llama", {"hidden_act": "gelu_pytorch_tanh", "rope_theta": 50.0}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 20.0}),
    "yarn": ("llama", {"rope_scaling": YARN, "rope_theta": 20.0}),
    "yarn's options": (
        "qwen2",
        {"rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 0.01, "truncate": False}},
    ),
    "yarn's scales": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a late window": ("qwen2", WINDOWED | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 with an early window": (
        "qwen3",
        WINDOWED | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
    "untied gpt2": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "exact gelu": ("gpt2", {"activation_function": "gelu", "layer_norm_epsilon": 0.1}),
    "mixtral": ("mixtral", {"sliding_window": 5}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 10}),
    "qwen3_moe with a sum of 1": ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 3}),
    "dense": ("qwen3_moe", DENSE),
    "granitemoe": ("granitemoe", GRANITE | {"tie_word_embeddings": True, "attention_bias": True}),
    "ernie4_5": ("ernie4_5", {}),
    "ernie4_5 with biases": (
        "ernie4_5",
        {"use_bias": True, "tie_word_embeddings": False, "rope_scaling": YARN},
    ),
    "ernie4_5_moe": ("ernie4_5_moe", {}),
    "ernie4_5_moe at intervals": (
        "ernie4_5_moe",
        {
            "num_hidden_layers": 6,
            "moe_layer_interval": 2,
            "moe_layer_end_index": 4,
            "moe_num_shared_experts": 0,
        },
    ),
    "granite": ("granite", GRANITE | {"mlp_bias": True, "attention_bias": True}),
    "granitemoehybrid": (
        "granitemoehybrid",
        GRANITE
        | {"num_local_experts": 0, "position_embedding_type": "rope", "tie_word_embeddings": True},
    ),
    "granitemoehybrid with experts and no positions": ("granitemoehybrid", GRANITE),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3 with windows": ("smollm3", WINDOWED | {"no_rope_layers": [0, 1], "mlp_bias": True}),
    "phi3": ("phi3", {"sliding_window": 5}),
    "phi3 with partial longrope": (
        "phi3",
        {
            "hidden_size": 32,
            "partial_rotary_factor": 0.5,
            "rope_scaling": LONGROPE,
            "original_max_position_embeddings": 12,
        },
    ),
    "gemma3_text": ("gemma3_text", {"num_hidden_layers": 6}),
    "gemma3_text scaled": (
        "gemma3_text",
        {
            "layer_types": [FULL, SLIDING],
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 30.0,
            "query_pre_attn_scalar": 7,
            "num_key_value_heads": 1,
            "attention_bias": True,
            "tie_word_embeddings": False,
        },
    ),
    "gemma4_text": ("gemma4_text", REUSING),
    "gemma4_text with experts": (
        "gemma4_text",
        K_EQ_V | BESIDE | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    ),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        K_EQ_V | {"tie_word_embeddings": False, "attention_bias": True, "rms_norm_eps": 0.1},
    ),
    "olmo2": ("olmo2", {"num_key_value_heads": 4}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "rope_scaling": YARN}),
    "olmo3 with biases": ("olmo3", {"layer_types": [FULL, SLIDING], "attention_bias": True}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen2_moe with a dense block": (
        "qwen2_moe",
        WINDOWED | {"mlp_only_layers": [1], "norm_topk_prob": True, "qkv_bias": False},
    ),
    "glm4_moe": ("glm4_moe", {"attention_bias": True}),
    "glm4_moe with groups": (
        "glm4_moe",
        GROUPS
        | {
            "use_qk_norm": True,
            "routed_scaling_factor": 2.5,
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
            "rope_scaling": YARN,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        GROUPS | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v3 with plain queries": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "rms_norm_eps": 0.1,
            "v_head_dim": 14,
        },
    ),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss clamped early": (
        "gpt_oss",
        {
            "swiglu_limit": 0.8,
            "swiglu_alpha": 1.2,
            "attention_bias": False,
            "layer_types": [FULL, FULL],
            "rope_parameters": {"rope_type": "default"},
        },
    ),
    "qwen3_5": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "qwen3_5 with uneven heads": (
        "qwen3_5_text",
        UNEVEN
        | {
            "num_hidden_layers": 3,
            "layer_types": [LINEAR, FULL, LINEAR],
            "attention_bias": True,
            "rms_norm_eps": 0.01,
            "rope_parameters": YARN | {"rope_theta": 20.0, "partial_rotary_factor": 0.5},
        },
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    # With 1e-6, rounding the weights moves transformers' own gradients by more than 1e-4.
    "qwen3_next": ("qwen3_next", {"rms_norm_eps": 1e-3}),
    "qwen3_next with a dense block": (
        "qwen3_next",
        UNEVEN | {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "lfm2": ("lfm2", {}),
    "lfm2 with biases": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": None,
            "full_attn_idxs": [1],
            "conv_bias": True,
            "conv_L_cache": 4,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.3,
            "block_multiple_of": 16,
            "tie_word_embeddings": False,
        },
    ),
    "lfm2_moe": ("lfm2_moe", {"routed_scaling_factor": 1.5}),
}
# For each family that has a part of its own, the model with the most parts.
DISTINCT = [
    *("ernie4_5 with biases", "ernie4_5_moe", "granite", "smollm3 with windows"),
    *("granitemoehybrid with experts and no positions", "phi3 with partial longrope"),
    *("gemma3_text scaled", "olmo2", "olmo3", "qwen2_moe", "glm4_moe with groups"),
    *("deepseek_v3", "gpt_oss", "gemma4_text", "gemma4_text with experts"),
    *("qwen3_5 with uneven heads", "qwen3_5_moe", "lfm2 with biases"),
]


def peer_of(name, **more):
    """Saved in the folder `hf`."""
    kind, options = MODELS[name]
    return random_model(kind, **json.loads(json.dumps(options)) | more)
