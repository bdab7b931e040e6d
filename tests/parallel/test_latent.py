"""Latent attention on two ranks, each of which has the whole down-projections."""

from pathlib import Path

import pytest

from fleetx.verification.comparison import TOLERANCE, gradient_differences
from tests.finetuning import QUANTIZE
from tests.models.test_latent import LATENT
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_inference import PROMPTS, assert_same_results

pytestmark = pytest.mark.layouts

MP, SEQUENCE, CONTEXT = (
    "Distributed.mp_degree=2",
    "Model.sequence_parallel=true",
    "Distributed.sep_degree=2",
)
ZERO_3 = "Distributed.sharding={sharding_degree: 2, sharding_stage: 3}"
CORE, MIXER = (
    f"Model={{use_recompute: true, recompute_granularity: {part}}}"
    for part in ("core_attn", "full_attn")
)
# The keys of each run, and the layouts that must repeat it.
RUNS = {
    "plain": ([], [[MP], [MP, SEQUENCE, MIXER], [CONTEXT, CORE], [ZERO_3, MIXER]]),
    "plain queries": (["Model.q_lora_rank=null", "Optimizer.name=Muon"], [[MP], [MP, SEQUENCE]]),
    "lora": (
        ["Model={pretrained: plain, lora: {rank: 2, dropout: 0.2}}"],
        [[MP], [MP, SEQUENCE], [CONTEXT]],
    ),
    "quantized": (
        [QUANTIZE, "Compress.Quantization={activation_preprocess_type: pact, pact_alpha: 1}"],
        [[MP], [MP, SEQUENCE]],
    ),
}


def test_two_ranks_train_and_decode_as_one_process():
    def case(out, name, layout=()):
        steps = 1 if name == "quantized" else 2  # later, a rounding may go either way
        return Case(out, [LATENT, f"Engine.max_steps={steps}", *RUNS[name][0], *layout])

    def decoding(out, *layout):
        keys = ["Model.pretrained=plain", "Generation={num_beams: 2, max_dec_len: 5}", *layout]
        return Case(out, keys, "gpt_base", command="generate", prompts=PROMPTS)

    pairs = [
        (case(f"{name} {number}", name, layout), name)
        for name, (_, layouts) in RUNS.items()
        for number, layout in enumerate(layouts)
    ]
    run_cases(1, [*(case(name, name) for name in RUNS), one := decoding("one")])
    run_cases(2, [*(found for found, _ in pairs), two := decoding("two", MP)])
    for found, name in pairs:
        if name == "quantized":  # a bound's gradient is one sum, whose terms nearly cancel
            differences = gradient_differences(Path(found.out), Path(name))
            assert max(difference.size for difference in differences) < TOLERANCE
        else:
            assert_same_run(found.out, name)
    assert_same_results([two], [one])
