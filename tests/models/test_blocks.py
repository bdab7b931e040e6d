"""Models whose blocks differ: Qwen3-MoE with dense layers, and a user's own spec."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fleetx
from fleetx import InputError, nn
from fleetx.cli import main
from fleetx.cli.plan import describe_workload
from fleetx.config.parallel import Degrees
from fleetx.config.transformer import transformer_spec
from fleetx.objectives.pretrain import Pretrain
from fleetx.planner.candidates import Candidate, Candidates
from fleetx.planner.devices import GPUS
from fleetx.planner.search import estimates
from fleetx.planner.stages import Stages
from fleetx.planner.workload import Workload
from fleetx.verification.trial import shrunk
from tests.helpers import (
    SMALL,
    assert_same_bits,
    our_logits,
    relative_error,
    small_config,
    tensors,
    train,
)
from tests.inference.test_weight_types import round_in_place
from tests.models.test_families import TOKENS, assert_close, edit_config, loaded
from tests.peers import q8_0, random_model, their_logits

SCRATCH = [
    "Model={architecture: qwen3_moe, head_dim: 8, moe_configs: {num_experts: 4, top_k: 2}}",
    "Model={ffn_hidden_size: 12, dense_ffn_hidden_size: 200, mlp_only_layers: [0]}",
]


def dense_first(**options):
    return random_model("qwen3_moe", mlp_only_layers=[0], **options)


def layout(recompute=None, **degrees):
    return Candidates.of([Candidate(Degrees(**degrees), 0, False, 1, recompute)])


@pytest.mark.parametrize("dense", [[0], [0, 1]])
def test_a_model_from_keys_resumes_and_loads_in_transformers(dense):
    keys = [*SCRATCH, f"Model.mlp_only_layers={dense}"]
    train(*keys, "Engine.max_steps=3", out="whole")
    train(*keys, "Engine.max_steps=2")
    train(*keys, "Engine.max_steps=3")
    assert_same_bits(tensors(), tensors("whole"))
    fleetx.convert("out", "hf", "hf")
    peer = loaded("hf")
    assert (peer.config.mlp_only_layers, peer.config.intermediate_size) == (dense, 200)
    assert_close(our_logits("out", TOKENS[:16]), their_logits(peer, TOKENS[:16]))
    spec = transformer_spec(small_config(*keys, "Model.vocab_size=257"))
    assert spec.parameter_count() == peer.num_parameters()


def test_lora_reaches_both_kinds_of_block_and_merges():
    dense_first()
    train("Model={pretrained: hf, lora: {rank: 2}}", "Data.Train.dataset.max_seq_len=16")
    for layer in ("0.linear1", "1.experts.3.linear1"):
        assert tensors()[f"gpt.decoder.layers.{layer}.lora_B"].any()
    fleetx.convert("out", "merged", "hf")
    assert_close(our_logits("out", TOKENS), their_logits(loaded("merged"), TOKENS))


def test_peft_loads_an_adapter_of_attention():
    from peft import PeftModel

    peer = dense_first()
    train("Model={pretrained: hf, lora: {rank: 2, targets: [qkv_proj, out_proj]}}")
    fleetx.convert("out", "adapter", "peft")
    adapted = PeftModel.from_pretrained(peer, "adapter")
    assert_close(our_logits("adapter", TOKENS), their_logits(adapted, TOKENS))


def test_int8_rounds_the_layers_of_both_kinds_of_block(kernels):
    peer = dense_first()
    experts = peer.model.layers[1].mlp.experts

    def linear(x, weight):
        return torch.from_numpy(q8_0(x.numpy(), np.float32) @ q8_0(weight.detach().numpy()).T)

    def run_experts(x, chosen, weights):
        inner = (linear(x, weight).chunk(2, 1) for weight in experts.gate_up_proj)
        each = map(linear, (experts.act_fn(gate) * up for gate, up in inner), experts.down_proj)
        results = torch.stack([*each], 1).take_along_dim(chosen[..., None], 1)
        return (results * weights[..., None]).sum(1)

    round_in_place(peer, "int8")
    experts.forward = run_experts
    found = our_logits("hf", TOKENS, "Generation.weight_type=int8")
    assert relative_error(found, their_logits(peer, TOKENS)) < 1e-3


def test_gguf_is_refused_by_name():
    dense_first(norm_topk_prob=True)
    with pytest.raises(InputError, match="qwen3moe cannot have mlp_only_layers; convert it to hf"):
        fleetx.convert("hf", "model.gguf", "gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder_sparse_step": 0}, "config.json: decoder_sparse_step is 0"),
        ({"mlp_only_layers": "0"}, "config.json: mlp_only_layers is '0'"),
        ({"intermediate_size": -1}, "config.json: intermediate_size -1 is not supported"),
        ({"mlp_only_layers": [1]}, r"lacks the tensor layers\.0\.mlp\.gate\.weight"),
    ],
)
def test_wrong_dense_layers_are_named(changes, message):
    dense_first()
    edit_config(**changes)
    with pytest.raises(InputError, match=message):
        fleetx.convert("hf", "ours", "fleetx")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["Model.dense_ffn_hidden_size=7", "Distributed.mp_degree=2"], "the MLP's width"),
        (["Model.ffn_hidden_size=7", "Distributed.mp_degree=2"], "the experts' width"),
        (["Model.mlp_only_layers=[0,1]", "Distributed.ep_degree=2"], "the model has no experts"),
    ],
)
def test_every_block_constrains_the_layout(keys, message):
    with pytest.raises(InputError, match=message):
        small_config(*SCRATCH, *keys, ranks=2)


@pytest.mark.parametrize(("dense", "expected"), [([7], [1]), ([0, 1, 2, 3, 4, 5, 6, 8], [0])])
def test_the_small_copy_keeps_each_kind_of_block(dense, expected):
    config = small_config(*SCRATCH, f"Model={{num_layers: 9, mlp_only_layers: {dense}}}")
    small = Pretrain.small_copy(shrunk(config), Path()).model
    assert (small.num_layers, small.mlp_only_layers) == (2, expected)


@pytest.mark.slow
def test_verify_passes_with_expert_parallelism(capsys):
    keys = [*SCRATCH, "Distributed={dp_degree: 2, ep_degree: 2}", "Global.micro_batch_size=2"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(("stages", "virtual"), [(1, 1), (2, 1), (3, 1), (4, 1), (3, 2)])
def test_the_planner_finds_the_fullest_stage(stages, virtual):
    keys = "Model={num_layers: 8, mlp_only_layers: [3], vocab_size_divisible_unit: 1}"
    config = small_config(*SCRATCH, keys, "Model={dense_ffn_hidden_size: 9000, vocab_size: 257}")
    work = describe_workload(config, GPUS["A100"])
    spec, chunks = work.spec, np.array_split(np.arange(8), stages * virtual)
    held = [
        [spec.block_tensors(n) for chunk in chunks[stage::stages] for n in chunk]
        for stage in range(stages)
    ]
    held[0].append(spec.embedding_tensors())
    held[-1].append(spec.head_tensors())
    sizes = [sum(x.size for part in parts for x in part.values()) for parts in held]
    found = Stages.of(work, layouts := layout(pp=stages, virtual=virtual))
    assert found.values.tolist() == [sizes[int(index)] for index in found.index]
    assert estimates(work, layouts)[0].memory["weights"] == work.weight_bytes * max(sizes)


def test_blocks_that_are_not_recomputed_count_in_their_own_stage():
    def activations(exempt):
        keys = f"Model={{num_layers: 6, vocab_size: 257, no_recompute_layers: {exempt}}}"
        work = describe_workload(small_config(keys), GPUS["A100"])
        return Stages.of(work, layout("full", pp=3))

    assert activations([]).recomputable.tolist() == [[1, 1]]
    assert activations([2, 5]).recomputable.tolist() == [[1, 0.5, 0.5]]


class Unlike(nn.ModelSpec):
    """Block 2 has no attention, and an MLP that is three times as wide."""

    def embedding_tensors(self):
        return {}

    head_tensors = embedding_tensors

    def block_tensors(self, index):
        width, inner = self.hidden_size, self.ffn_hidden_size * (3 if index == 2 else 1)
        shapes = {"up": (width, inner), "down": (inner, width)}
        shapes |= {} if index == 2 else {"qkv": (width, 3 * width), "out": (width, width)}
        return {
            key: nn.TensorSpec(f"{index}.{key}", shape, "attention" if n > 1 else "mlp")
            for n, (key, shape) in enumerate(shapes.items())
        }

    def sample_length(self, max_seq_len):
        return 10


class Doubled(Unlike):
    def activations(self, value_bytes, on_gpu):
        usual = super().activations(value_bytes, on_gpu)
        return replace(usual, mlp=2 * usual.mlp, attention=0, scores=0, outside=0)


def test_a_users_unlike_blocks_are_each_counted():
    sizes = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 5}
    spec, weights = Unlike(**sizes), 3 * (4 * 8 * 8 + 2 * 8 * 5) + 2 * 8 * 15
    assert spec.parameter_count() == weights
    assert spec.flops_per_token(10) == 6 * weights + 3 * 12 * 8 * 10
    assert spec.shrunk(1).num_layers == 3
    work = Workload.of(small_config(), Doubled(**sizes), GPUS["A100"], None)
    # Each MLP keeps its activation's input and result. Backward needs half of the widest besides.
    kept = 2 * 2 * (3 * 5 + 15 + 15 / 2) * 10 * work.activation_bytes
    assert estimates(work, layout())[0].memory["activations"] == kept
