"""The recipes, and the commands that take a MODEL."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fleetx
from fleetx import InputError
from fleetx.cli import main
from tests.chats import CHATS, PAIRS, PLAIN_PAIRS, prepare_chats
from tests.finetuning import ROWS, write_csv, write_lines
from tests.helpers import ROOT, TEXT, contents, records, train
from tests.peers import their_logits

FLOAT32 = ["-o", "Engine.mix_precision.enable=false"]
GREEDY = ["Generation={temperature: 0, max_dec_len: 6}"]
OWN = """
import fleetx
class Doubled(fleetx.Objective):
    rows = "chats"
    def loss(self, batch, hidden):
        factor = float(self.config.model.options["factor"])
        return self.mean_of(-factor * self.token_log_probs(batch, hidden))
"""


@pytest.fixture
def peer():
    return prepare_chats()


def run(*arguments):
    assert main([*map(str, arguments)]) == 0


def tune(recipe, model, data, output, *overrides):
    run(
        "train",
        "-c",
        recipe,
        "--model",
        model,
        "--data",
        data,
        "--output",
        output,
        *FLOAT32,
        *overrides,
    )


def continued(capsys, *arguments):
    capsys.readouterr()
    run("generate", "--json", *arguments)
    return json.loads(capsys.readouterr().out)["token_ids"]


def encode(text):
    return transformers.AutoTokenizer.from_pretrained("hf").encode(text)


def their_log_probs(model, prompt, answer):
    """Of the answer's tokens."""
    tokens = encode(prompt + answer)
    scores = their_logits(model, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    return scores[len(encode(prompt)) - 1 :].numpy()


def test_sft_then_dpo_take_a_line_each_and_paths_are_literal(peer):
    data, output = Path("{a}, b: c #[1].jsonl"), '[out] "é", 😀'
    data.write_text(Path("chats.jsonl").read_text())
    tune("sft", "hf", data, output)
    found = fleetx.evaluate(output)
    assert found["loss"] == pytest.approx(records(output, "eval")[-1]["loss"], rel=1e-5)
    assert found["examples"] == 1
    assert json.loads(Path(output, "eval.json").read_text()) == found
    assert fleetx.evaluate(output, data)["loss"] < fleetx.evaluate("hf", data)["loss"]

    tune("dpo", output, "pairs.jsonl", "null", "Model.dpo.beta=0.5")
    margin = records("null", "eval")[-1]["reward_margin"]
    assert fleetx.evaluate("null")["reward_margin"] == pytest.approx(margin, abs=1e-4)
    after, before = (fleetx.evaluate(x, "pairs.jsonl") for x in ("null", output))
    gain = after["log_prob_chosen"] - before["log_prob_chosen"]
    assert after["reward_chosen"] == pytest.approx(0.5 * gain, abs=1e-4)
    assert (after["examples"], "reward_chosen" in before) == (20, False)


def test_a_run_remembers_its_fields_without_a_chat_template():
    prepare_chats("gpt2", template=None)
    write_lines("rows.jsonl", [{"q": x["prompt"], "a": x["chosen"]} for x in PLAIN_PAIRS[:3]])
    tune(
        "sft", "hf", "rows.jsonl", "out", "Data.Train.dataset={prompt_field: q, response_field: a}"
    )
    assert fleetx.evaluate("out", "rows.jsonl")["examples"] == 3
    (result,) = fleetx.generate("out", [{"q": "1 green", "a": " bottles"}])
    assert (result.prompt, result.reference) == ("1 green", " bottles")


def test_a_classifier_remembers_its_columns(peer):
    write_csv("rows.csv", [{"said": x["text"], "team": x["label"]} for x in ROWS])
    tune(
        "classify",
        "hf",
        "rows.csv",
        "out",
        "Data.Train.dataset={text_field: said, label_field: team}",
    )
    run("predict", "out", "rows.csv", "--output", "guessed.jsonl")
    guessed = map(json.loads, Path("guessed.jsonl").read_text().splitlines())
    found = fleetx.evaluate("out", "rows.csv")
    assert found["accuracy"] == np.mean([x["prediction"] == x["team"] for x in guessed])
    assert found["examples"] == len(ROWS)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("recipe", ["sft", "dpo", "classify"])
def test_the_recipes_keep_their_batch_and_have_a_twin_for_all_weights(recipe, ranks):
    lora, full = (fleetx.load_config(x, ranks=ranks) for x in (recipe, f"{recipe}_full"))
    smaller = fleetx.load_config(recipe, ["Global.micro_batch_size=1"], ranks=ranks)
    assert lora.global_.global_batch_size == smaller.global_.global_batch_size == 8
    assert lora.objective == full.objective == recipe
    assert (bool(lora.model.lora), full.model.lora) == (True, None)
    assert lora.optimizer.lr.learning_rate == pytest.approx(10 * full.optimizer.lr.learning_rate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train -c sft --data a", "--model"),
        ("train -c dpo_full --data a", "--model"),
        ("plan -c sft", "--model"),
        ("train -c classify --model a", "--data"),
        ("eval org/name", "--data"),
        ("eval", "name the model first"),
        ("generate --prompt a b", "name the model first"),
        ("eval a -c sft", "not both"),
        ("chat a -o Model.pretrained=b", "name the weights once"),
    ],
)
def test_what_is_missing_is_named(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_exactly_the_named_model_is_loaded(peer, capsys):
    given = {"_base_": "sft_full", "Model": {"pretrained": "hf"}}
    given["Data"] = {"Train": {"dataset": {"input_dir": "chats.jsonl"}}}
    given["Optimizer"] = {"lr": {"learning_rate": 0.1}}
    fleetx.train(given | {"Engine": {"max_steps": 2, "save_load": {"output_dir": "output"}}})
    Path("lr=1").symlink_to("hf")
    prompt, before = torch.tensor([encode("green")]), contents("hf")
    expected = peer.generate(prompt, do_sample=False, max_new_tokens=6)[
        0, prompt.shape[1] :
    ].tolist()
    for arguments in (
        ["hf", "--prompt", "green", "-o", *GREEDY, "Engine.save_load.output_dir=output"],
        ["lr=1", "--prompt", "green", "-o", *GREEDY],
        ["--prompt", "green", "-o", *GREEDY, "hf"],
    ):
        assert continued(capsys, *arguments) == expected
    assert continued(capsys, "output", "--prompt", "green", "-o", *GREEDY) != expected

    losses = [fleetx.evaluate(x, "chats.jsonl")["loss"] for x in ("hf", "output", "output:best")]
    files = [*Path("output").glob("hf-*/eval.json"), "output/eval.json", "output/best/eval.json"]
    assert [json.loads(Path(file).read_text())["loss"] for file in files] == losses

    run("export", "hf", "--output", "graph")
    (result,) = fleetx.infer(fleetx.api.as_config("graph", GREEDY), ["green"])
    assert (result.token_ids, contents("hf")) == (expected, before)


def test_a_stored_class_is_imported_only_if_it_is_named(peer, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("doubling.py").write_text(OWN)
    own = "Model.objective=doubling.Doubled"
    tune("sft", "hf", "chats.jsonl", "out", own, "Model.options.factor=2", "Engine.max_steps=1")
    del sys.modules["doubling"]
    assert continued(capsys, "out", "--prompt", "green")
    plain = fleetx.evaluate("out")["loss"]
    assert "doubling" not in sys.modules
    run("eval", "out", "-o", own)
    assert json.loads(Path("out/eval.json").read_text())["loss"] == pytest.approx(2 * plain, 1e-5)


def test_a_run_of_a_users_module_needs_its_name(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    own = "Model.module=tests.toy_module.Weighted"
    outcome = train(own, "Engine.eval_iters=-1")
    with pytest.raises(InputError, match=f"pass -o {own}"):
        fleetx.evaluate("out")
    run("eval", "out", "-o", own)
    found = json.loads(Path("out/eval.json").read_text())
    assert found["loss"] == pytest.approx(outcome.losses["eval"], rel=1e-6)


def test_a_pretraining_run_is_scored_on_its_own_split_and_length():
    keys = "Data.Train.dataset={split: [9, 1, 0], max_seq_len: 8}", "Engine.eval_iters=-1"
    outcome = train(*keys)
    found = fleetx.evaluate("out")
    assert found["ppl"] == pytest.approx(np.exp(outcome.losses["eval"]), rel=1e-5)
    Path("new.txt").write_text(TEXT[:99])
    windows = fleetx.api.as_config("out", ["Offline_Eval={eval_path: new.txt, max_seq_len: 8}"])
    assert fleetx.evaluate("out", "new.txt") == fleetx.evaluate(windows)


def test_any_model_is_scored_on_answers_pairs_and_documents(peer):
    chosen, rejected = (
        [their_log_probs(peer, x["prompt"], x[side] + "<|endoftext|>") for x in PLAIN_PAIRS[:6]]
        for side in ("chosen", "rejected")
    )
    write_lines("pairs.jsonl", PLAIN_PAIRS[:6])
    assert fleetx.evaluate("hf", "pairs.jsonl") == pytest.approx(
        {
            "accuracy": np.mean([a.sum() > b.sum() for a, b in zip(chosen, rejected, strict=True)]),
            "normalized_accuracy": np.mean(
                [a.mean() > b.mean() for a, b in zip(chosen, rejected, strict=True)]
            ),
            "log_prob_chosen": np.mean([x.sum() for x in chosen]),
            "log_prob_rejected": np.mean([x.sum() for x in rejected]),
            "examples": 6,
        },
        rel=1e-4,
    )

    Path("set").mkdir()
    write_lines("set/train.jsonl", CHATS)
    write_csv(
        "set/val.csv", [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PLAIN_PAIRS[:6]]
    )
    loss = -np.concatenate(chosen).mean()
    expected = {"loss": loss, "ppl": np.exp(loss), "examples": 6}
    assert fleetx.evaluate("hf", "set") == pytest.approx(expected, rel=1e-4)

    texts = TEXT.splitlines()[:3]
    write_lines("texts.jsonl", [{"text": text} for text in texts])
    scores = np.concatenate([their_log_probs(peer, text[0], text[1:]) for text in texts])
    found = fleetx.evaluate("hf", "texts.jsonl")
    assert (found["ppl"], found["documents"]) == (pytest.approx(np.exp(-scores.mean()), 1e-4), 3)


def test_rows_that_suit_several_objectives_or_none(peer, logged):
    write_lines("both.jsonl", [PAIRS[1] | CHATS[1]])
    assert "accuracy" in fleetx.evaluate("hf", "both.jsonl")
    assert "choose with -o Model.objective=sft" in logged.text
    assert "ppl" in fleetx.evaluate(
        fleetx.api.as_config("hf", ["Model.objective=sft"]), "both.jsonl"
    )
    write_csv("rows.csv", ROWS)
    with pytest.raises(InputError, match=r"no classifier's head.*Model\.objective=pretrain"):
        fleetx.evaluate("hf", "rows.csv")
    run("eval", "hf", "--data", "rows.csv", "-o", "Model.objective=pretrain")
    write_lines("odd.jsonl", [{"q": "a", "a": "b"}])
    with pytest.raises(InputError, match=r"odd\.jsonl:1: .* this one has q, a"):
        fleetx.evaluate("hf", "odd.jsonl")
