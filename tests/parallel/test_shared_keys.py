"""Gemma 4's attention and Qwen3.5's gate on several ranks, against one process."""

import json
from itertools import cycle
from pathlib import Path

import pytest

from fleetx.verification.comparison import TOLERANCE, gradient_differences, report_differences
from tests.helpers import TEXT, column, train
from tests.models.test_shared_keys import PARTS, SHARING, recomputing
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_inference import PROMPTS, assert_same_results
from tests.parallel.test_layouts import MODES, OPTIONS, RUN
from tests.sharing import DPO, SFT, UNSHARED, write_rows

pytestmark = pytest.mark.layouts

MODES = MODES | {"pp": ["Distributed={pp_degree: 2, pp_layers: [1, 6]}"]}
INPUTS = "Model={hidden_size_per_layer_input: 8, final_logit_softcapping: 5}"
GEMMA = [
    *RUN,
    *SHARING,
    INPUTS,
    "Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}",
    "Data.Train.dataset={input_dir: lines.jsonl, mask_documents: true}",
]
GATED = [
    *RUN,
    "Model={architecture: qwen3_5_text, linear_attention_layers: [], attention_bias: true}",
    "Model={num_attention_heads: 8, num_key_value_heads: 2, head_dim: 8, ffn_hidden_size: 24}",
]
SHORT = "Engine.max_steps=2"


@pytest.fixture(autouse=True)
def documents():
    lines = (json.dumps({"text": line[: 3 + len(line) % 9]}) for line in TEXT.splitlines())
    Path("lines.jsonl").write_text("\n".join(lines))


def decoding(out, weights, *layout):
    keys = [f"Model.pretrained={weights}", "Generation={num_beams: 2, max_dec_len: 5}", *layout]
    return Case(out, keys, "gpt_base", command="generate", prompts=PROMPTS)


def test_a_run_that_resumes_in_each_mode_in_turn_is_that_of_one_process():
    modes = [MODES[name] for name in ("pp", "sharding-3", "mp", "mp-sequence", "sep")]
    modes.append(["Distributed={pp_degree: 2, pp_layers: auto}"])
    legs = [
        Case("hops", [*GEMMA, *mode, *options, f"Engine.max_steps={leg}"])
        for leg, (mode, options) in enumerate(zip(modes, cycle(OPTIONS)), 1)
    ]
    whole = Case("one", [*GEMMA, f"Engine.max_steps={len(legs)}"])
    run_cases(1, [whole, alone := decoding("alone", "one")])
    run_cases(2, [*legs, divided := decoding("mp", "one", *MODES["mp"])])
    runs = Path("hops"), Path("one")
    assert (runs[0] / "train.log").read_text().count("resuming") == len(legs) - 1
    assert column("loss", "hops") == pytest.approx(column("loss", "one"), abs=1e-5)
    differences = gradient_differences(*runs) + report_differences(*runs, "grad_norm")
    worst = max(differences, key=lambda difference: difference.size)
    assert worst.size < TOLERANCE, worst
    assert_same_results([divided], [alone])


def assert_all_match(ranks, references, layouts):
    """`layouts` has a reference's name and further overrides for each."""
    run_cases(1, [Case(name, [*keys, UNSHARED]) for name, keys in references.items()])
    cases = [
        Case(f"{name} {number}", [*references[name], *layout])
        for number, (name, layout) in enumerate(layouts)
    ]
    run_cases(ranks, cases)
    for (name, _), case in zip(layouts, cases, strict=True):
        assert_same_run(case.out, name)


@pytest.mark.slow
def test_each_mode_makes_the_run_of_one_process():
    write_rows()
    sizes = "Model.max_position_embeddings=48", "Engine.max_steps=1"
    train(*SHARING, INPUTS, *sizes, out="base")
    references = {
        "gemma": [*GEMMA, SHORT],
        "muon": [*GEMMA, SHORT, "Optimizer.name=Muon"],
        "gated": [*GATED, SHORT],
        "tree": [*SFT, "Model.pretrained=base"],
        "adapter": [*DPO, "Model={pretrained: base, lora: {rank: 3}}"],
    }
    pairs = zip(MODES.values(), cycle(reversed(OPTIONS)))
    layouts = [("gemma", [*mode, *options]) for mode, options in pairs]
    layouts += [("gemma", [*MODES["sharding-3"], recomputing(part)]) for part in PARTS[:2]]
    layouts += [("muon", MODES["mp"]), ("gated", MODES["sep"]), ("gated", MODES["mp-sequence"])]
    layouts += [("tree", MODES[name]) for name in ("sep", "pp")]
    layouts += [
        ("adapter", [*MODES[name], recomputing("full")]) for name in ("mp-sequence", "sharding-3")
    ]
    assert_all_match(2, references, layouts)


@pytest.mark.slow
def test_four_ranks_share_key_heads_and_combine_modes():
    references = {"gemma": [*GEMMA, SHORT], "gated": [*GATED, SHORT]}
    four, unfused = "Distributed.mp_degree=4", "Model.fuse_attn_qkv=false"
    layouts = [("gated", [four]), ("gated", [four, unfused]), ("gemma", [four])]
    layouts += [(name, [*MODES["mp-sequence"], *MODES["sep"]]) for name in references]
    layouts += [("gemma", [*MODES["pp"], *MODES[name]]) for name in ("mp-sequence", "sharding-3")]
    assert_all_match(4, references, layouts)
