"""Generation, evaluation and exported models on the simulated GPU, against the CPU."""

import json
import string
from functools import partial
from pathlib import Path

import pytest

import fleetx
from tests.helpers import TEXT, small_config, train, trained_config
from tests.parallel.jobs import run_cases
from tests.parallel.test_inference import LAYOUTS, PROMPTS, assert_same_results, cases
from tests.peers import random_gpt2, random_model
from tests.simulated_gpu.runs import CPU, FAMILIES, PRECISIONS, on_gpu

pytestmark = pytest.mark.usefixtures("device")

GPU = ["Global.device=gpu", "Engine.mix_precision.enable=false"]
GREEDY = "Generation={decode_strategy: greedy_search, min_dec_len: LENGTH, max_dec_len: LENGTH}"
MODELS = {
    "gpt2": partial(random_gpt2, n_embd=32, n_positions=160),
    "llama": partial(random_model, hidden_size=32, max_position_embeddings=160),
    "mistral": partial(random_model, "mistral", sliding_window=4, max_position_embeddings=160),
}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """Models whose next token is so certain that no rounding changes it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("learned"))
        Path("text.txt").write_text(string.ascii_lowercase * 100)
        Path("cycle.txt").write_text(string.ascii_lowercase * 3)
        for family, keys in FAMILIES.items():
            train(*keys, CPU, "Engine={max_steps: 60, logging_freq: 60}", out=family)
        return Path.cwd()


def greedy(length, *overrides):
    keys = GREEDY.replace("LENGTH", str(length))
    return trained_config(
        "hf", "Model.tokenizer=bytes", "Inference.model_dir=exported", keys, *overrides
    )


@pytest.mark.parametrize("name", MODELS)
def test_one_and_two_gpus_generate_and_score_as_the_cpu(name):
    MODELS[name]()
    Path("short.txt").write_text(TEXT[:150])
    lines = [json.dumps({"text": text}) for text in TEXT.splitlines()[:5]]
    Path("five.jsonl").write_text("\n".join(lines))
    run_cases(1, [*(references := cases("cpu", CPU)), *(found := cases("gpu", *GPU))])
    if name == "llama":
        several = [case for mode, keys in LAYOUTS.items() for case in cases(mode, keys, *GPU)]
        run_cases(2, several, on_gpus=True)
        found += several
    assert_same_results(found, references)


@pytest.mark.parametrize("name", MODELS)
def test_sequences_join_and_leave_a_batch_as_on_the_cpu(name):
    MODELS[name]()
    prompts = [TEXT[:length] for length in (9, 1, 140, 30, 5, 70, 2)]
    keys = "Generation={batch_size: 3, min_dec_len: 0, stop: [a, e, i, o, u, n, r, s, t]}"
    expected, found = (fleetx.generate(greedy(15, keys, *x), prompts) for x in ([CPU], GPU))
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert len({len(x.token_ids) for x in found}) > 1


def test_weights_are_bfloat16_or_quantized_on_request(learned):
    keys = [f"Model.pretrained={learned / 'llama'}", GREEDY.replace("LENGTH", "9"), *GPU]

    def completion(*more):
        return fleetx.generate(small_config(*keys, *more), ["abc"])[0]

    mixed = completion("Engine.mix_precision={enable: true, dtype: bfloat16, level: O2}")
    assert completion("Generation.weight_type=bfloat16") == mixed != completion()
    for weight_type in ("int8", "int4"):
        quantized = completion(f"Generation.weight_type={weight_type}")
        assert quantized.text == "defghijkl" and quantized != completion()


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_precision_continues_and_scores_a_learned_text_as_the_cpu(learned, family, precision):
    def results(*device):
        keys = [f"Model.pretrained={learned / family}", GREEDY.replace("LENGTH", "9"), *device]
        config = small_config(*keys, f"Offline_Eval.eval_path={learned / 'cycle.txt'}")
        completions = fleetx.generate(config, ["abc", "klmno"])
        return [x.text for x in completions], fleetx.evaluate(config)["ppl"]

    texts, perplexity = results(*on_gpu(precision))
    assert texts == ["defghijkl", "pqrstuvwx"]
    assert perplexity == pytest.approx(results(CPU)[1], rel=5e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("command", [fleetx.generate, fleetx.infer])
def test_decoding_uploads_once_per_token_and_downloads_only_logits(device, name, command):
    def costs(length):
        before = [device.counter(x) for x in ("uploads", "downloaded_bytes")]
        completions = command(greedy(length, *GPU), ["To be", "or"])
        after = [device.counter(x) for x in ("uploads", "downloaded_bytes")]
        return [x.token_ids for x in completions], after[0] - before[0], after[1] - before[1]

    MODELS[name]()
    fleetx.export(greedy(1, CPU))
    tokens, _, _ = costs(140)  # for which the cache has to grow
    assert tokens == [x.token_ids for x in fleetx.generate(greedy(140, CPU), ["To be", "or"])]
    (_, uploads, downloaded), (_, more_uploads, more_downloaded) = costs(20), costs(120)
    assert more_uploads - uploads == 100
    assert more_downloaded - downloaded <= 100 * 2 * 512 * 4  # two rows of padded logits


def test_a_model_is_exported_on_a_gpu_for_any_device():
    train(*FAMILIES["llama"], CPU)
    fleetx.export(small_config(*FAMILIES["llama"], *GPU))
    search = "Generation={num_beams: 3, max_dec_len: 6}"
    expected = fleetx.generate(small_config(*FAMILIES["llama"], search, CPU), PROMPTS)
    for where in ([CPU], GPU):
        found = fleetx.infer(small_config(search, *where), PROMPTS)
        assert [x.token_ids for x in found] == [x.token_ids for x in expected]
