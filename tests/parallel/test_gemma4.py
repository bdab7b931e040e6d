"""Experts beside the MLP, and per-layer embeddings, on several ranks against one process."""

import pytest

from fleetx.verification.trial import LEAST_EPSILON
from tests.families import peer_of
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, MODES

pytestmark = pytest.mark.layouts

RUN = ["Model.pretrained=hf", "Engine.max_steps=2", "Global.micro_batch_size=1"]
RUN += ["Engine.balance_loss_weight=0.1", f"Optimizer.epsilon={LEAST_EPSILON}"]
QLORA = ["Model.lora={rank: 3, base_type: int4}"]


def assert_all_match(ranks, common, layouts):
    peer = peer_of("gemma4_text with experts", hidden_size_per_layer_input=6)
    for block in peer.model.layers:  # nothing else scales the scores, which would swell rounding
        block.self_attn.q_norm.weight.data /= 4
    peer.save_pretrained("hf")
    run_cases(1, [Case("one", [*RUN, *common])])
    cases = [Case(str(n), [*RUN, *common, *layout]) for n, layout in enumerate(layouts)]
    run_cases(ranks, cases)
    for case in cases:
        assert_same_run(case.out, "one")


def test_ranks_that_divide_the_experts():
    assert_all_match(2, [], [MODES["mp"], MODES["mp-sequence"], EP])


@pytest.mark.slow
@pytest.mark.parametrize("common", [["Optimizer.name=Muon"], QLORA], ids=["muon", "qlora"])
def test_the_other_modes(common):
    recomputed = [*MODES["sharding-3"], "Model.use_recompute=true"]
    modes = [MODES[name] for name in ("sep", "pp", "mp-sequence")]
    assert_all_match(2, common, [*modes, recomputed])
