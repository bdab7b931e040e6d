"""Generation and evaluation on two ranks against one process."""

import json
import string
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import TEXT
from tests.parallel.jobs import Case, run_cases
from tests.peers import random_gpt2, random_model
from tests.test_references import assert_gptcs_loss, assert_reproduced, gptc_step, reference_cases

pytestmark = pytest.mark.layouts

MODEL = ["Model={pretrained: hf, tokenizer: bytes}"]
PROMPTS = ["a", "To be, ", "", "or not", "a"]
JOBS = {
    "sampling": ["Generation={num_return_sequences: 2, max_dec_len: 6, batch_size: 2}"],
    "beams": ["Generation={num_beams: 3, num_return_sequences: 2, max_dec_len: 6}"],
    "schema": ["Generation={json_schema: {enum: [ab, [1, 2], 34]}, min_p: 0.1, max_dec_len: 6}"],
    "perplexity": ["Offline_Eval={eval_path: short.txt, batch_size: 3}"],
    "cloze": ["Offline_Eval={eval_path: five.jsonl, cloze_eval: true, batch_size: 2}"],
}
LAYOUTS = {"dp": "Distributed.dp_degree=2", "mp": "Distributed.mp_degree=2"}


def cases(prefix, *layout, trap=None):
    return [
        Case(
            f"{prefix} {name}",
            [*MODEL, *overrides, *layout],
            "gpt_base",
            trap,
            command="generate" if "Generation" in overrides[0] else "evaluate",
            prompts=PROMPTS,
        )
        for name, overrides in JOBS.items()
    ]


def assert_same_results(several, references):
    for case, reference in zip(several, cycle(references)):
        for found, expected in zip(case.results(), reference.results(), strict=True):
            for name in ("prompt", "text", "token_ids", "finish_reason", "reference", "reasoning"):
                assert found.pop(name, None) == expected.pop(name, None), case.out
            assert found == pytest.approx(expected, rel=1e-4), case.out


@pytest.mark.parametrize(
    ("save_model", "layouts"),
    [
        (random_gpt2, LAYOUTS),
        (partial(random_model, "qwen3", num_key_value_heads=1), LAYOUTS),
        # One token goes to one expert, so the other rank gets none.
        (
            partial(random_model, "qwen3_moe", num_experts_per_tok=1),
            {"ep": "Distributed.ep_degree=2"},
        ),
        (partial(random_model, "qwen3_5_text"), {"mp": LAYOUTS["mp"]}),
        pytest.param(partial(random_model, "lfm2"), LAYOUTS, marks=pytest.mark.slow),
    ],
    ids=["gpt2", "qwen3", "qwen3_moe", "qwen3_5", "lfm2"],
)
def test_two_ranks_generate_and_score_as_one_process(save_model, layouts):
    save_model()
    Path("short.txt").write_text(TEXT[:150])
    lines = [json.dumps({"text": text}) for text in TEXT.splitlines()[:5]]
    Path("five.jsonl").write_text("\n".join(lines))
    run_cases(1, one := cases("one"))
    several = [case for name, layout in layouts.items() for case in cases(name, layout)]
    run_cases(2, several := [*several, *cases("plain", LAYOUTS["mp"], trap="no_kernels")])
    assert_same_results(several, one)


def test_two_ranks_round_their_shards_as_one_process_rounds_the_whole():
    random_model(hidden_size=64, intermediate_size=128)  # so that no block spans two shards

    def scores(ranks):
        keys = [*MODEL, f"Distributed.mp_degree={ranks}", "Generation.max_dec_len=1"]
        typed = [
            Case(
                f"{name} {ranks}",
                [*keys, f"Generation.weight_type={name}"],
                "gpt_base",
                command="generate",
                prompts=list(string.ascii_letters),
            )
            for name in ("bfloat16", "int8")
        ]
        run_cases(ranks, typed)
        return np.array([[result["score"] for result in case.results()] for case in typed])

    one, two = scores(1), scores(2)
    bfloat16_agrees, int8_agrees = abs(two - one) < 1e-4
    assert bfloat16_agrees.all()
    # Ranks sum in another order, which now and then rounds an input to the next integer.
    assert int8_agrees.mean() > 0.8
    assert (abs(one[0] - one[1]) < 1e-4).mean() < 0.1  # other weights would change every score


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_two_ranks_reproduce_the_references(public_data, layout):
    references = reference_cases(public_data, layout, "Offline_Eval.batch_size=3")
    gptc = Case("gptc", [*gptc_step(public_data), layout, "Global.micro_batch_size=1"])
    run_cases(2, [*references, gptc])
    assert_gptcs_loss(gptc.out)
    for case in references:
        assert_reproduced(case)
