"""`plan`'s GPU estimates beside the throughput that other trainers publish for the same runs."""

from dataclasses import dataclass, replace

from fleetx.cli.plan import describe_workload
from fleetx.config.loader import load_config_for_any_launch
from fleetx.planner.candidates import Candidates
from fleetx.planner.devices import GPUS, Device
from fleetx.planner.search import estimates

_KEYS = "num_layers hidden_size num_attention_heads ffn_hidden_size vocab_size num_key_value_heads"
_SHAPES = {
    "Llama 2 13B": (40, 5120, 40, 13824, 32000, 40),
    "Llama 2 70B": (80, 8192, 64, 28672, 32000, 8),
    "Llama 3 8B": (32, 4096, 32, 14336, 128256, 8),
    "Llama 3 70B": (80, 8192, 64, 28672, 128256, 8),
    "MPT 1.3B": (24, 2048, 16, 8192, 50368),
    "MPT 7B": (32, 4096, 32, 16384, 50368),
    "MPT 13B": (40, 5120, 40, 20480, 50368),
    "MPT 65B": (80, 8192, 64, 32768, 50368),
}
_A100, _H100 = GPUS["A100"], GPUS["H100"]
_SLOWER_H100 = replace(_H100, bandwidth=2.4e12)  # torchtitan's have HBM2e


@dataclass(frozen=True)
class Run:
    """In bfloat16, with FSDP over all GPUs."""

    source: str
    model: str
    device: Device
    gpus: int
    micro: int
    length: int
    recompute: str | None
    published: int  # tokens/s per GPU
    passes: int = 1

    def planned(self) -> float:
        sizes = zip(_KEYS.split(), _SHAPES[self.model], strict=False)
        keys = [f"Model.{key}={size}" for key, size in sizes] + [
            f"Model.architecture={'gpt2' if self.model.startswith('MPT') else 'llama'}",
            f"Model.max_position_embeddings={self.length}",
            "Model={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}",
            f"Model.use_recompute={bool(self.recompute)}",
            f"Model.recompute_granularity={self.recompute or 'full'}",
            "Engine.mix_precision.dtype=bfloat16",
            f"Global.micro_batch_size={self.micro}",
            f"Global.global_batch_size={self.gpus * self.micro * self.passes}",
            f"Distributed.sharding={{sharding_degree: {self.gpus}, sharding_stage: 3}}",
        ]
        work = describe_workload(load_config_for_any_launch("gpt_base", keys), self.device)
        (estimate,) = estimates(work, Candidates.of([work.configured]))
        return work.tokens_per_second(estimate.seconds) / self.gpus


# torchtitan's selective recompute repeats every second matmul. `full_attn` is the nearest to it.
RUNS = [
    Run("torchtitan", "Llama 2 13B", _A100, 64, 2, 4096, None, 2162),
    Run("torchtitan", "Llama 2 70B", _A100, 64, 2, 4096, "full", 353),
    Run("torchtitan", "Llama 3 8B", _A100, 64, 1, 8192, "full_attn", 2973),
    Run("torchtitan", "Llama 3 70B", _A100, 64, 1, 8192, "full", 331),
    Run("torchtitan", "Llama 3 8B", _SLOWER_H100, 8, 2, 8192, "full_attn", 5762),
    Run("torchtitan", "Llama 3 8B", _SLOWER_H100, 128, 2, 8192, "full_attn", 5605),
    Run("LLM Foundry", "MPT 1.3B", _H100, 64, 20, 2048, None, 44402),
    Run("LLM Foundry", "MPT 7B", _H100, 8, 6, 2048, None, 10643),
    Run("LLM Foundry", "MPT 7B", _H100, 8, 2, 32768, "full", 3318, passes=2),
    Run("LLM Foundry", "MPT 13B", _H100, 64, 2, 2048, None, 4800),
    Run("LLM Foundry", "MPT 65B", _H100, 64, 8, 2048, "full", 1039, passes=4),
]


def table() -> str:
    lines = ["| Source | Model | GPUs | Micro-batch | Recompute | Published | Planned | Error |"]
    lines.append("|---" * 8 + "|")
    for run in RUNS:
        planned = run.planned()
        lines.append(
            f"| {run.source} | {run.model} | {run.gpus} {run.device.name} | {run.micro} x "
            f"{run.length:,} | {run.recompute or 'no'} | {run.published:,} | {planned:,.0f} | "
            f"{planned / run.published - 1:+.0%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
