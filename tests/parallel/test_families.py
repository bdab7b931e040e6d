"""Each new kind of layer in each mode, against one process."""

import json
from itertools import cycle, product
from pathlib import Path

import pytest

from fleetx.verification.comparison import TOLERANCE, gradient_differences, report_differences
from tests.helpers import TEXT, column, tensors
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, MODES, OPTIONS, PAIRS, RUN

pytestmark = pytest.mark.layouts

GROUPED, WINDOW = "num_key_value_heads: 2", "sliding_window: 5, full_attention_layers: [1]"
DENSE_FIRST = "mlp_only_layers: [0], dense_ffn_hidden_size: 40"
EXPERTS = "ffn_hidden_size: 12, moe_configs: {num_experts: 8, top_k: 3"
DELTA = "head_dim: 8, linear_num_key_heads: 4, linear_num_value_heads: 8, linear_key_head_dim: 6, "
# A document's first result is (q . k) v. Its norm makes that nearly the sign of q . k, whose slope
# would amplify rounding from step to step, unless the epsilon is large.
DELTA += "linear_value_head_dim: 10, norm_epsilon: 0.01"
FAMILIES = {
    "ernie4_5_moe": f"{GROUPED}, {DENSE_FIRST}, {EXPERTS}}}",
    "olmo3": f"{GROUPED}, {WINDOW}, attention_bias: true",
    "deepseek_v3": f"q_lora_rank: 14, kv_lora_rank: 10, qk_nope_head_dim: 6, qk_rope_head_dim: 4, "
    f"v_head_dim: 8, {DENSE_FIRST}, {EXPERTS}, n_group: 4, topk_group: 2}}",
    "gpt_oss": f"{GROUPED}, {WINDOW}, swiglu_limit: 0.5, {EXPERTS}}}",
    "qwen3_5_moe_text": f"{GROUPED}, {DELTA}, linear_attention_layers: [0, 2], {EXPERTS}}}",
}
OTHERS = {
    "gemma3_text": f"num_key_value_heads: 1, head_dim: 6, {WINDOW}, query_pre_attn_scalar: 9",
    "lfm2": f"{GROUPED}, conv_layers: [0, 2], conv_bias: true",
    "olmo2": "num_key_value_heads: 1",
    "qwen2_moe": f"{GROUPED}, {EXPERTS}}}",
    "glm4_moe": f"{GROUPED}, use_qk_norm: true, {DENSE_FIRST}, {EXPERTS}}}",
    "granitemoehybrid": "nope_layers: [0, 1, 2], residual_multiplier: 0.4, "
    f"attention_multiplier: 0.2, {EXPERTS}}}",
    "phi3": "partial_rotary_factor: 0.5, rope_scaling: {type: longrope, factor: 4, "
    "original_max_position_embeddings: 6, short_factor: [1, 2], long_factor: [3, 9]}",
}
KEYS = FAMILIES | OTHERS


def modes_of(family):
    return MODES | ({"ep": EP} if "moe_configs" in KEYS[family] else {})


def case(family, name, *overrides):
    keys = [
        *RUN,
        f"Model={{architecture: {family}, {KEYS[family]}}}",
        "Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}",
        "Data.Train.dataset={input_dir: lines.jsonl, mask_documents: true}",
    ]
    return Case(f"{family} {name}", [*keys, *overrides])


def assert_same_biases(out, reference):
    found, expected = tensors(out), tensors(reference)
    for name in (name for name in expected if name.endswith("selection_bias")):
        assert expected[name].any()
        assert found[name].tobytes() == expected[name].tobytes(), name


@pytest.fixture(autouse=True)
def documents():
    lines = (json.dumps({"text": line[: 3 + len(line) % 9]}) for line in TEXT.splitlines())
    Path("lines.jsonl").write_text("\n".join(lines))


def test_a_run_that_resumes_in_each_mode_in_turn_is_that_of_one_process():
    wholes, legs = [], []
    for family in FAMILIES:
        for leg, (mode, options) in enumerate(zip(modes_of(family).values(), cycle(OPTIONS)), 1):
            legs.append(case(family, "hops", *mode, *options, f"Engine.max_steps={2 * leg}"))
        wholes.append(case(family, "one", f"Engine.max_steps={2 * leg}"))
    run_cases(1, wholes)
    run_cases(2, legs)
    for family in FAMILIES:
        runs = Path(f"{family} hops"), Path(f"{family} one")
        assert (runs[0] / "train.log").read_text().count("resuming") == len(modes_of(family)) - 1
        assert column("loss", runs[0]) == pytest.approx(column("loss", runs[1]), abs=1e-5)
        differences = gradient_differences(*runs) + report_differences(*runs, "grad_norm")
        worst = max(differences, key=lambda difference: difference.size)
        assert worst.size < TOLERANCE, (family, worst)
        assert_same_biases(*runs)


def assert_all_match(ranks, layouts):
    """`layouts` has a family, a name and overrides for each."""
    run_cases(1, [case(family, "one") for family in {family for family, *_ in layouts}])
    run_cases(ranks, cases := [case(*layout) for layout in layouts])
    for (family, *_), own in zip(layouts, cases, strict=True):
        assert_same_run(own.out, f"{family} one")
        assert_same_biases(own.out, f"{family} one")


@pytest.mark.slow
@pytest.mark.parametrize("family", KEYS)
def test_each_mode_makes_the_run_of_one_process(family):
    modes = zip(modes_of(family).items(), cycle(reversed(OPTIONS)))
    assert_all_match(2, [(family, name, *mode, *options) for (name, mode), options in modes])


@pytest.mark.slow
def test_pairs_of_modes_make_the_run_of_one_process():
    layouts = [
        (family, f"{a} x {b}", *MODES[a], *MODES[b])
        for (a, b), family in zip(PAIRS, cycle(FAMILIES))
    ]
    for family, mode in product(FAMILIES, ("mp-sequence", "pp")):
        if "ep" in modes_of(family):
            layouts.append((family, f"ep x {mode}", *EP, *MODES[mode]))
    layouts += [(family, "mp 4", "Distributed.mp_degree=4") for family in FAMILIES]
    assert_all_match(4, layouts)
