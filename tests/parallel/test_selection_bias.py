"""The selection bias has the same bits in every layout, and after a resume in another."""

import pytest

from tests.helpers import assert_same_bits, tensors
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, EPOCHS, MODES

pytestmark = pytest.mark.layouts

# Its epochs end with short batches, for which some ranks run fillers.
MODEL = [
    *EPOCHS,
    "Model={architecture: glm4_moe, num_key_value_heads: 2, head_dim: 8, ffn_hidden_size: 16}",
    "Model={mlp_only_layers: [0], dense_ffn_hidden_size: 32}",
    "Model.moe_configs={num_experts: 8, top_k: 2, n_group: 4, topk_group: 2}",
    "Engine={selection_bias_rate: 0.01, balance_loss_weight: 0.1}",
    "Optimizer.name=Muon",
]
LAYOUTS = {
    **{mode: MODES[mode] for mode in ("mp-sequence", "sep", "pp", "sharding-2")},
    "ep x sharding-3": [*EP, *MODES["sharding-3"], "Model.use_recompute=true"],
}


def biases(run):
    return {name: x for name, x in tensors(run).items() if name.endswith(".selection_bias")}


def test_the_bias_is_that_of_one_process():
    run_cases(1, [Case("one", MODEL), Case("resumed", [*MODEL, "Engine.max_steps=1"])])
    cases = [Case(name, [*MODEL, *keys]) for name, keys in LAYOUTS.items()]
    run_cases(2, [*cases, Case("resumed", [*MODEL, *EP])])
    assert biases("one") and all(bias.any() for bias in biases("one").values())
    for name in LAYOUTS:
        assert_same_run(name, "one")
    for name in [*LAYOUTS, "resumed"]:
        assert_same_bits(biases(name), biases("one"))
