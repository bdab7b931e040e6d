"""Small random models in transformers, to compare with."""

import gguf
import numpy as np
import torch
import transformers

from fleetx.common.quantized import quantize

END = 256
MOES = ("mixtral", "qwen3_moe", "granitemoe")
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 0.7}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NARROW = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_ROUTED = _NARROW | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"q_lora_rank": 14, "kv_lora_rank": 10, "num_key_value_heads": 4}
_LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 6}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 2}
_GATED_SHARED = _NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 20}
_CONV = {"layer_types": ["conv", "full_attention"]}
_GEMMA4 = {"head_dim": 10, "global_head_dim": 16, "sliding_window": 5}
_SIZES = {
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 257},
    "gemma4_unified_text": _GEMMA4,
    "qwen3": {"head_dim": 10},
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS,
    "qwen3_moe": _EXPERTS | _NARROW,
    "qwen2_moe": _GATED_SHARED,
    "ernie4_5": {"head_dim": 10},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12},
    "granitemoehybrid": _EXPERTS
    | {"shared_intermediate_size": 20, "mamba_n_heads": 4, "layer_types": ["attention"] * 2},
    "gemma3_text": {"head_dim": 10, "query_pre_attn_scalar": 10, "sliding_window": 5},
    "olmo3": {"sliding_window": 5},
    "glm4_moe": _ROUTED | {"head_dim": 8},
    "deepseek_v3": _ROUTED | _LATENT,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _GATED_SHARED,
    "qwen3_next": _DELTA | _GATED_SHARED,
    "lfm2": _CONV | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONV | _NARROW | {"num_experts": 4, "num_dense_layers": 1},
    "gpt_oss": _EXPERTS | {"head_dim": 10, "sliding_window": 5},
}
_GPT2_LAYERS = {
    "self_attn.qkv_proj": "attn.c_attn",
    "self_attn.out_proj": "attn.c_proj",
    "linear1": "mlp.c_fc",
    "linear2": "mlp.c_proj",
}


def names_in_transformers(layers=2):
    """For each of the blocks' matrices of a GPT-2."""
    return {
        f"gpt.decoder.layers.{n}.{ours}.weight": f"h.{n}.{theirs}.weight"
        for n in range(layers)
        for ours, theirs in _GPT2_LAYERS.items()
    }


def random_model(kind="llama", folder="hf", task=transformers.AutoModelForCausalLM, **options):
    """Of any family, with two queries to a key head. It fits the byte tokenizer."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "hidden_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 32}
    if kind != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 40}
    sizes |= _SIZES.get(kind, {})
    ends = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    model = task.from_config(transformers.AutoConfig.for_model(kind, **sizes | ends | options))
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases and norms matter
            parameter += 0.3 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # at first, a state is gone within one token
                parameter.normal_(-1, 1)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar", "expert_bias")):
                buffer += 0.3 * torch.randn_like(buffer)
    model.save_pretrained(folder)
    return model.eval()


def random_gpt2(folder="hf", seed=0, **sizes):
    """Its biases and norms matter, and with `vocab_size` 257 it fits the byte tokenizer."""
    torch.manual_seed(seed)
    shape = {"vocab_size": 257, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 4} | sizes
    config = transformers.GPT2Config(**shape, bos_token_id=END, eos_token_id=END)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def q8_0(values, scale_type=np.float16):
    """Rounded along the last axis, as the gguf package does it. Its scales are float16."""
    width = values.shape[-1]
    blocks = np.pad(values.reshape(-1, width), [(0, 0), (0, -width % 32)]).reshape(-1, 32)
    stored = gguf.quants.quantize(blocks, gguf.GGMLQuantizationType.Q8_0)
    if scale_type == np.float16:
        blocks = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType.Q8_0)
    else:
        blocks = stored[:, 2:].view(np.int8) * (abs(blocks).max(1, keepdims=True) / 127)
    return blocks.reshape(*values.shape[:-1], -1)[..., :width]


def stored_as(values, weight_type):
    """As packed weights hold values[outputs, inputs]. Only int4's choice of codes is fleetx's."""
    if weight_type == "bfloat16":
        return torch.tensor(values).bfloat16().float().numpy()
    if weight_type == "int8":
        return q8_0(values)
    found = gguf.quants.dequantize(quantize(values, "int4"), gguf.GGMLQuantizationType.Q4_0)
    return found[:, : values.shape[1]]


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0]
