import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.data.tokenizers.library import ByteTokenizer
from tests.helpers import contents, environment, train
from tests.peers import random_model

WEIGHTS = "model.safetensors"


def variant(folder, seed, kind="llama", **options):
    model = random_model(kind, folder, **options)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def give_tokenizer(folder, template=None, tokens=()):
    tokenizer = ByteTokenizer().with_template(template, tokens)
    for name, content in tokenizer.files().items():
        Path(folder, name).write_bytes(content)


def assert_mean(folder, sources, shares):
    found, given = load_file(f"{folder}/{WEIGHTS}"), [load_file(f"{x}/{WEIGHTS}") for x in sources]
    assert found.keys() == given[0].keys()
    for name, values in found.items():
        expected = np.average([x[name] for x in given], 0, np.array(shares, np.float64))
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_transformers_loads_the_weighted_mean(kind, monkeypatch):
    monkeypatch.setattr("fleetx.checkpoint.formats.foreign.PIECE_VALUES", 200)
    models = [variant(name, seed, kind) for seed, name in enumerate("abc")]
    assert main(["merge", "a", "b", "c", "--weights", "4", "2", "-1", "--output", "mean"]) == 0
    found = transformers.AutoModelForCausalLM.from_pretrained("mean").state_dict()
    for name, values in found.items():
        a, b, c = (model.state_dict()[name] for model in models)
        torch.testing.assert_close(values, (4 * a + 2 * b - c) / 5, rtol=1e-6, atol=1e-6)


def test_what_the_models_share_keeps_its_bits_and_paddle_stays_unloaded():
    variant("a", 0)
    code = "import sys, fleetx; fleetx.merge(['a'] * 3, 'mean'); assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)
    found, given = load_file(f"mean/{WEIGHTS}"), load_file(f"a/{WEIGHTS}")
    assert all(found[name].tobytes() == given[name].tobytes() for name in given)


def test_every_kind_of_source_is_merged():
    variant("base", 0)
    give_tokenizer("base")
    keys = "Model.pretrained=base", "Engine.max_steps=2", "Engine.eval_freq=1"
    train(*keys, "Engine.save_load.save_steps=1", "Data.Train.dataset.split=[8, 2, 0]", out="run")
    train(*keys, "Model.lora.rank=2", out="lora")
    fleetx.convert("base", "base.gguf", "gguf")
    sources = ["run/checkpoints/step_00000001", "run:best", "lora", "base.gguf"]
    for number, source in enumerate(sources):
        fleetx.convert(source, f"alone{number}", "hf")
    fleetx.merge(sources, "mean")
    assert_mean("mean", [f"alone{number}" for number in range(4)], [1] * 4)


def test_a_classifiers_outputs_are_matched_by_their_labels():
    task = transformers.AutoModelForSequenceClassification
    a = variant("a", 0, task=task, id2label={0: "no", 1: "yes"})
    b = variant("b", 1, task=task, id2label={0: "yes", 1: "no"})
    fleetx.merge(["a", "b"], "mean")
    mean = task.from_pretrained("mean")
    assert mean.config.id2label == {0: "no", 1: "yes"}
    torch.testing.assert_close(mean.score.weight, (a.score.weight + b.score.weight.flip(0)) / 2)
    variant("c", 1, task=task, id2label={0: "no", 1: "maybe"})
    with pytest.raises(InputError, match=r"c has Model.labels \['no', 'maybe'\], but a has"):
        fleetx.merge(["a", "c"], "other")


def test_the_result_has_the_first_template_and_the_shortest_context(logged):
    for seed, (name, template) in enumerate([("a", None), ("b", "{{ 1 }}"), ("c", "{{ 2 }}")]):
        variant(name, seed, max_position_embeddings=32 + seed % 2 * -8)
        give_tokenizer(name, template)
    fleetx.merge(["a", "b", "c"], "mean")
    fleetx.merge(["a", "b", "c"], "chosen", tokenizer="c")
    assert logged.text.count("the result has that of b") == 1
    assert transformers.AutoTokenizer.from_pretrained("mean").chat_template == "{{ 1 }}"
    assert transformers.AutoTokenizer.from_pretrained("chosen").chat_template == "{{ 2 }}"
    assert json.loads(Path("mean/config.json").read_text())["max_position_embeddings"] == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "qwen2"}, "b has Model.architecture qwen2, but a has llama"),
        ({"intermediate_size": 48}, "b has Model.ffn_hidden_size 48, but a has 40"),
        ({"vocab_size": 260}, "b has Model.vocab_size 260, but a has 257"),
        ({"rope_theta": 50.0}, "b has Model.rope_theta 50.0, but a has 10000.0"),
        ({"num_key_value_heads": 1, "num_attention_heads": 2}, "num_attention_heads 2"),
    ],
)
def test_another_shape_or_setting_is_refused_by_its_key(options, message):
    variant("a", 0)
    variant("b", 1, **options)
    with pytest.raises(InputError, match=message):
        fleetx.merge(["a", "b"], "mean")
    assert not Path("mean").exists()


def test_another_vocabulary_is_refused():
    for name in "ab":
        variant(name, 0, vocab_size=258)
        give_tokenizer(name, tokens=[f"<{name}>"])
    with pytest.raises(InputError, match=r"b has another tokenizer than a: .* '<a>' as token 257"):
        fleetx.merge(["a", "b"], "mean")


@pytest.mark.parametrize(
    ("models", "weights", "message"),
    [
        ("ab", None, "at least two models, not 1"),
        (["a", "b"], [1], "2 models need 2 weights, not 1"),
        (["a", "b"], [1, float("nan")], "finite number, unlike nan"),
        (["a", "b"], [0, 0], "sum to zero"),
        (["a", "b", "c"], [0.1, 0.2, -0.3], "sum to zero"),
    ],
)
def test_bad_weights_are_refused_before_any_model_is_read(models, weights, message):
    with pytest.raises(InputError, match=message):
        fleetx.merge(models, "mean", weights)


def test_a_failure_leaves_no_target_and_an_existing_one_stays():
    variant("a", 0)
    variant("b", 1)
    before = contents(".")
    with pytest.raises(InputError, match="a exists"):
        fleetx.merge(["a", "b"], "a")
    assert contents(".") == before
    tensors = load_file(f"b/{WEIGHTS}")
    tensors["model.norm.weight"][3] = np.nan
    save_file(tensors, f"b/{WEIGHTS}")
    with pytest.raises(InputError, match=r"b: .*model.norm.weight\) holds nan"):
        fleetx.merge(["a", "b"], "mean")
    assert contents(".").keys() == before.keys()
