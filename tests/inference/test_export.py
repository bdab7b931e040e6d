import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fleetx
from tests.finetuning import CLASSIFY, QUANTIZE, ROWS, prepare
from tests.helpers import SMALL, environment, run_command, small_config, train, trained_config
from tests.inference.test_engine import poisoned_model
from tests.peers import their_logits

PROMPTS = ["a", "To be, ", "", "or not"]
SEARCHES = [
    "Generation={decode_strategy: greedy_search, max_dec_len: 9, batch_size: 3}",
    "Generation={num_return_sequences: 2, max_dec_len: 6}",
    "Generation={num_beams: 3, num_return_sequences: 2, max_dec_len: 6}",
]

# What the manual tells users who have Paddle alone.
WITHOUT_FLEETX = """
import sys, numpy as np
from paddle import inference, to_tensor
predictor = inference.create_predictor(inference.Config("m/model.json", "m/model.pdiparams"))
ids, mask = np.array([[0, 0, 7, 8], [1, 2, 3, 4]]), np.array([[0, 0, 1, 1], [1, 1, 1, 1]])
pasts = [np.zeros((2, 2, 4, 0, 6), np.float32)] * 2
logits, *presents = predictor.run([to_tensor(x) for x in [ids, mask, *pasts]])
np.save("logits.npy", logits.numpy())
assert presents[1].shape == [2, 2, 4, 4, 6] and "fleetx" not in sys.modules
"""


@pytest.fixture(autouse=True)
def base():
    return prepare()


def assert_same_completions(*overrides):
    for search in SEARCHES:
        config = small_config(*overrides, search)
        pairs = zip(fleetx.infer(config, PROMPTS), fleetx.generate(config, PROMPTS), strict=True)
        for found, expected in pairs:
            assert (found.text, found.token_ids) == (expected.text, expected.token_ids)
            assert found.score == pytest.approx(expected.score, rel=1e-4)


def test_a_language_model_continues_as_generate_does_and_runs_on_paddle_alone(base):
    model = ["Model.pretrained=hf", "Inference.model_dir=m"]
    assert fleetx.export(small_config(*model)) == Path("m")
    assert_same_completions(*model)
    (answered,) = fleetx.infer(small_config(*model), [{"prompt": "a", "completion": "b"}])
    assert (answered.prompt, answered.reference) == ("a", "b")
    subprocess.run([sys.executable, "-c", WITHOUT_FLEETX], check=True, capture_output=True)
    expected = [their_logits(base, tokens)[-1] for tokens in ([7, 8], [1, 2, 3, 4])]
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-4)


def test_weights_that_are_not_finite_are_not_exported():
    poisoned_model()
    with pytest.raises(fleetx.InputError, match="holds nan, and weights must be finite"):
        fleetx.export(trained_config("hf", "Model.tokenizer=bytes", "Inference.model_dir=m"))
    assert not list(Path("m").glob("*"))


def test_the_command_loads_none_of_the_models_code():
    train("Engine.save_load.output_dir=über out")
    options = ["-c", SMALL, "-o", "Engine.save_load.output_dir=über out", SEARCHES[0]]
    exported = run_command("export", *options, "Distributed.mp_degree=2")
    assert (exported.stdout, exported.stderr.count("\n")) == ("wrote über out/exported\n", 1)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fleetx", "inference", *options, "--json"],
        input="7 green",
        env=environment(),
        capture_output=True,
        text=True,
    )
    (expected,) = fleetx.generate(small_config(*options[3:]), ["7 green"])
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids
    assert "fleetx.inference.export.runtime" in done.stderr
    assert not any(f"fleetx.{name}" in done.stderr for name in ("models", "nn", "ops", "engine"))


def test_a_quantized_model_has_int8_weights_and_agrees_with_its_source():
    sizes = {}
    for out, overrides in (("float", []), ("out", [QUANTIZE])):
        train("Model.pretrained=hf", *overrides, out=out)
        folder = fleetx.export(small_config("Model.pretrained=hf", out=out))
        sizes[out] = (folder / "model.pdiparams").stat().st_size
    linear_values, scales = 2 * 12 * 24 * 24, 2 * (9 * 24 + 4)
    assert sizes["float"] - sizes["out"] == pytest.approx(3 * linear_values - 4 * scales, rel=0.02)
    assert_same_completions("Model.pretrained=hf")


@pytest.mark.parametrize(
    "extra", ["Model={lora: {rank: 2}, lead_in: true}", "Data.Train.dataset.label_field=score"]
)
def test_a_classifier_predicts_as_in_its_test_pass(extra):
    run = [*CLASSIFY, extra, "Data.Test.dataset.input_dir=rows.csv"]
    run += ["Data.Train.dataset={text_pair_field: more, max_length: 9}"]
    train(*run)
    fleetx.export(small_config("Model.pretrained=out", "Inference.model_dir=m", out="other"))
    texts = [f"{row['text']}\t{row['more']}" for row in ROWS]
    found = fleetx.infer(small_config("Inference.model_dir=m"), texts)
    with Path("out/predictions.csv").open(encoding="utf-8") as file:
        for result, row in zip(found, csv.DictReader(file), strict=True):
            if "score" in extra:
                assert result.label == pytest.approx(float(row["prediction"]), abs=1e-4)
            else:
                assert result.label == row["prediction"]
                share = result.probabilities[result.label]
                assert share == pytest.approx(float(row["probability"]), abs=1e-4)


def test_damage_is_named_and_no_foreign_file_is_replaced():
    config = small_config("Model.pretrained=hf")
    with pytest.raises(fleetx.InputError, match="holds no exported model"):
        fleetx.infer(config, ["a"])
    weights = fleetx.export(config) / "model.pdiparams"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(fleetx.InputError, match=r"model\.pdiparams has .* bytes instead of"):
        fleetx.infer(config, ["a"])
    fleetx.export(config)
    assert fleetx.infer(config, ["a"])
    Path("model.json").write_text("mine")
    with pytest.raises(fleetx.InputError, match="export did not write it"):
        fleetx.export(small_config("Model.pretrained=hf", "Inference.model_dir=."))
    assert Path("model.json").read_text() == "mine"


RECURRENT = (
    "Model={architecture: qwen3_5_text, num_key_value_heads: 2, head_dim: 8, "
    "linear_attention_layers: [0, 1], linear_num_key_heads: 2, linear_num_value_heads: 2, "
    "linear_key_head_dim: 4, linear_value_head_dim: 6, linear_conv_kernel_dim: 2}"
)


def test_a_model_without_attention_is_exported_and_so_is_its_classifier():
    train(RECURRENT, "Engine.max_steps=1", out="recurrent")
    model = ["Model.pretrained=recurrent", "Inference.model_dir=m"]
    fleetx.export(small_config(*model))
    assert_same_completions(*model)
    test = "Data.Test.dataset.input_dir=rows.csv"
    train(*CLASSIFY, test, "Model.pretrained=recurrent", "Engine.max_steps=1")
    fleetx.export(config := small_config("Model.pretrained=out", "Inference.model_dir=m", out="b"))
    found = fleetx.infer(config, [row["text"] for row in ROWS])
    with Path("out/predictions.csv").open(encoding="utf-8") as file:
        expected = [float(row["probability"]) for row in csv.DictReader(file)]
    assert [x.probabilities[x.label] for x in found] == pytest.approx(expected, abs=1e-4)
