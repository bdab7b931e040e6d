"""Training steps on random tokens: fleetx's real `train`, and PyTorch."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import end_turn
from fleetx.checkpoint.formats.config_json import architecture_config
from fleetx.config.model_section import ModelConfig
from fleetx.spec.tensor import LoraSpec
from fleetx.spec.transformer import TransformerSpec

_WARM_UP_STEPS = 2
_ALL_LINEAR = ["qkv_proj", "out_proj", "linear1", "linear2"]


@dataclass(frozen=True)
class Size:
    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    steps_per_turn: int
    family: dict[str, Any] = field(default_factory=dict)  # further keys, unless it is GPT-2

    def model_keys(self, dropout: float = 0.0) -> dict[str, Any]:
        return {
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.positions,
            "hidden_size": self.width,
            "num_layers": self.layers,
            "num_attention_heads": self.heads,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
        } | self.family

    def spec(self, lora_rank: int = 0) -> TransformerSpec:
        lora = LoraSpec(lora_rank, 2 * lora_rank, tuple(_ALL_LINEAR)) if lora_rank else None
        return TransformerSpec.of(ModelConfig(**self.model_keys()), lora=lora)

    def torch_model(self, dropout: float = 0.0) -> Any:
        from benchmarks.torch_gpt import GPT, TransformersModel

        if self.family:
            has_loss = "router_aux_loss_coef" in self.spec().family.regularization
            balanced = {"output_router_logits": True} if has_loss else {}
            return TransformersModel(architecture_config(self.spec()) | balanced)
        padded = -(-self.vocabulary // 64) * 64  # faster for its matmuls
        return GPT(padded, self.positions, self.width, self.layers, self.heads, dropout)

    def ends_turn(self, step: int) -> bool:
        return step >= _WARM_UP_STEPS and step % self.steps_per_turn == 0


_SMOLLM2 = {"architecture": "llama", "num_key_value_heads": 3, "ffn_hidden_size": 1536}
_SMOLLM2 |= {"tie_word_embeddings": True, "rope_theta": 1e5, "norm_epsilon": 1e-5}
_MOE = {"architecture": "mixtral", "ffn_hidden_size": 1024}
_MOE |= {"moe_configs": {"num_experts": 8, "top_k": 2}}
_FINE_MOE = {"architecture": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 64}
_FINE_MOE |= {"ffn_hidden_size": 128, "moe_configs": {"num_experts": 64, "top_k": 8}}
_ODD = {"architecture": "llama", "ffn_hidden_size": 344}
_GEMMA = {"architecture": "gemma3_text", "num_key_value_heads": 1, "head_dim": 256}
_GEMMA |= {"ffn_hidden_size": 2048, "sliding_window": 512}
_DEEPSEEK = {"architecture": "deepseek_v3", "q_lora_rank": 384, "kv_lora_rank": 256}
_DEEPSEEK |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
_DEEPSEEK |= {"ffn_hidden_size": 352, "mlp_only_layers": [0], "dense_ffn_hidden_size": 2048}
_DEEPSEEK |= {"moe_configs": {"num_experts": 16, "top_k": 4, "n_group": 4, "topk_group": 2}}
# Three blocks in four have linear attention, and the heads are those of the published models.
_HYBRID = {"architecture": "qwen3_5_text", "num_key_value_heads": 2, "head_dim": 256}
_HYBRID |= {"linear_num_key_heads": 12, "linear_num_value_heads": 12, "ffn_hidden_size": 1792}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": True}
SIZES = {
    "124M": Size(50257, 1024, 768, 12, 12, 1),
    "small": Size(257, 64, 128, 4, 4, 50),
    "small Llama": Size(1000, 64, 100, 4, 5, 50, _ODD),
    "SmolLM2-135M": Size(49152, 8192, 576, 30, 9, 1, _SMOLLM2),
    "Gemma 3 270M": Size(262144, 32768, 640, 18, 4, 1, _GEMMA),
    "DeepSeek-V3 150M": Size(32000, 4096, 768, 7, 12, 1, _DEEPSEEK),
    "Qwen3.5 150M": Size(50257, 4096, 768, 12, 6, 1, _HYBRID),
    "moe": Size(8192, 256, 512, 4, 8, 2, _MOE),
    "moe with 64 experts": Size(8192, 256, 512, 4, 8, 2, _FINE_MOE),
    "its dense twin": Size(
        8192, 256, 512, 4, 8, 2, {"architecture": "llama", "ffn_hidden_size": 2048}
    ),
}


def train_fleetx(
    size: str,
    batch: int,
    length: int,
    dropout: float = 0.0,
    overrides: Sequence[str] = (),
    corpus_tokens: int = 1 << 20,
    untimed_steps: int = 0,
    bfloat16: bool = False,
    lora_rank: int = 0,
    base_type: str | None = None,
) -> None:
    import fleetx
    from fleetx.objectives.pretrain import Pretrain

    sizes, steps = SIZES[size], count(-untimed_steps)

    update = Pretrain.after_update

    def after_update(module: Pretrain, *arguments: Any) -> None:
        update(module, *arguments)
        if sizes.ends_turn(next(steps)):
            end_turn(sizes.steps_per_turn * batch * length)

    Pretrain.after_update = after_update  # so a turn is whole rounds of the engine's loop
    tokens, settings = Path(f"{os.getpid()}.npy"), Path(f"{os.getpid()}.yaml")  # for each rank
    _write_tokens(tokens, sizes.vocabulary, corpus_tokens)
    config = {
        "Global": {"global_batch_size": batch},
        "Engine": {"max_steps": 10**6, "save_load": {"output_dir": "out"}},
        "Model": sizes.model_keys(dropout),
        "Data": {"Train": {"dataset": {"input_dir": str(tokens), "max_seq_len": length}}},
        "Optimizer": {"weight_decay": 0.1, "grad_clip": {"clip_norm": 1.0}},
    }
    config["Engine"]["mix_precision"] = {"enable": bfloat16, "dtype": "bfloat16"}
    if lora_rank:
        adapter = {"rank": lora_rank, "alpha": 2 * lora_rank, "targets": _ALL_LINEAR}
        adapter |= {"base_type": base_type}
        config["Model"] |= {"pretrained": f"HuggingFaceTB/{size}", "lora": adapter}
    settings.write_text(json.dumps(config))
    fleetx.train(fleetx.load_config(settings, list(overrides)))


def train_torch(
    size: str,
    batch: int,
    length: int,
    compiled: bool,
    dropout: float = 0.0,
    bfloat16: bool = False,
    lora_rank: int = 0,
) -> None:
    import torch

    from benchmarks.torch_gpt import fused_adamw

    sizes = SIZES[size]
    model = sizes.torch_model(dropout)
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        model.model = get_peft_model(model.model, adapter)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = fused_adamw(trained)
    forward = torch.compile(model) if compiled else model
    for step in count(1):
        tokens = torch.randint(sizes.vocabulary, (batch, length + 1))
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = forward(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        if sizes.ends_turn(step):
            end_turn(sizes.steps_per_turn * batch * length)


def _write_tokens(path: Path, vocabulary: int, size: int) -> None:
    """In pieces, so that writing them does not count as the run's memory."""
    rng, piece = np.random.default_rng(0), 1 << 20
    dtype = np.dtype(np.uint16 if vocabulary <= 1 << 16 else np.int32)
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, size, piece):
            rng.integers(vocabulary, size=min(piece, size - start), dtype=dtype).tofile(file)
