"""Reward functions, their faults, and the scoring of generated answers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import fleetx
from tests import rl
from tests.chats import CHAT, CHATS, DPO, assistant, prepare_chats, user
from tests.finetuning import write_csv, write_lines
from tests.helpers import assert_same_bits, column, saved_steps, tensors, train
from tests.rl import GRPO, PROMPTS, draws, prepare_prompts

IN_ORDER = "Data.Train.dataset.shuffle=false"
EXACT = ["Model.metric.eval.name=ExactMatch", "Generation.max_dec_len=9"]
calls = []


def spy(prompts, completions, **kwargs):
    calls.append({"prompts": prompts, "completions": completions} | kwargs)
    kwargs["log_metric"]("size", len(completions))
    kwargs["log_extra"]("verdict", ["fine"] * len(completions))
    return torch.arange(len(completions))


def length(completions):
    return [len(completion[0]["content"]) for completion in completions]


def lines_in(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def test_a_function_gets_what_trl_gives_it(logged):
    prepare_prompts()
    rows = [{"prompt": [user("Hi")], "tests": [1, {"a": None}]}, {"prompt": "1 green", "more": 2.5}]
    write_lines("prompts.jsonl", rows)
    calls.clear()
    train(*GRPO, IN_ORDER, f"Model.grpo.rewards={__name__}.spy")
    tokenizer, (chat, text) = transformers.AutoTokenizer.from_pretrained("hf"), calls

    def decoded(call):
        return tokenizer.batch_decode(call["completion_ids"], skip_special_tokens=True)

    assert (chat["prompts"], text["prompts"]) == ([[user("Hi")]] * 4, ["1 green"] * 4)
    assert chat["completions"] == [[assistant(content)] for content in decoded(chat)]
    assert text["completions"] == decoded(text)
    assert (chat["tests"], chat["more"]) == ([[1, {"a": None}]] * 4, [None] * 4)
    assert (text["tests"], text["more"]) == ([None] * 4, [2.5] * 4)
    assert (chat["trainer_state"].global_step, chat["trainer_state"].max_steps) == (0, 1)
    assert (column("spy"), column("spy/size")) == ([1.5], [4])
    assert "verdict 'fine'" in logged.text


def test_an_async_function_and_a_spreadsheet_give_the_same_run():
    prepare_prompts()
    rows = [{"prompt": f"{n} green", "level": 1} for n in range(8)]
    write_lines("prompts.jsonl", rows)
    train(*GRPO, "Model.grpo.rewards=tests.rl.patient", out="async")
    Path("levels.py").write_text(
        "from tests.rl import parity\n"
        "def score(completion_ids, level):\n    return parity(completion_ids, map(int, level))"
    )
    write_csv("rows.csv", [{"Prompt": x["prompt"], "Level": x["level"]} for x in rows])
    train(*GRPO, "Model.grpo.rewards=levels.score", "Data.Train.dataset.input_dir=rows.csv")
    assert_same_bits(tensors(), tensors("async"))


@pytest.mark.parametrize(
    ("fault", "complaint", "culprit"),
    [
        ("raise", r"raised ZeroDivisionError: division by zero \(.*rl.py:\d+\)", 2),
        ("exit", "raised SystemExit", 0),
        ("nan", "returned nan; a reward is a finite number", 2),
        ("text", "returned '1'", 0),
        ("count", "returned 3 rewards, but should return a list of 4 rewards", 0),
        ("one", "returned 1.0, but should return a list", 0),
    ],
)
def test_a_fault_is_named_and_loses_nothing(fault, complaint, culprit):
    prepare_prompts()
    run = [*GRPO, IN_ORDER, "Model.grpo.rewards=[tests.rl.recorded, tests.rl.faulty]"]
    Path("fault").write_text(f"{fault} 9")
    with pytest.raises(fleetx.InputError, match=f"function tests.rl.faulty {complaint}") as caught:
        train(*run)
    ids, tokenizer = draws()[2, 9][culprit], transformers.AutoTokenizer.from_pretrained("hf")
    assert "the row: prompts.jsonl:10," in str(caught.value)
    assert repr(tokenizer.decode(ids, skip_special_tokens=True)) in str(caught.value)
    assert saved_steps() == [2]
    if fault == "raise":
        Path("fault").unlink()
        for out in ("out", "unbroken"):
            train(*run, out=out)
        assert_same_bits(tensors(), tensors("unbroken"))


def test_a_column_of_questions_gets_the_chat_template():
    prepare_prompts()
    write_csv(
        "rows.csv",
        [{"Question": x["prompt"][0]["content"], "Answer": x["answer"]} for x in PROMPTS],
    )
    found = []
    for name in ("rows.csv", "prompts.jsonl"):
        fleetx.evaluate(fleetx.api.as_config("hf", ["Generation.max_dec_len=3"]), name)
        (path,) = Path("output").glob("*/answers.jsonl")
        found.append([line | {"row": None} for line in lines_in(path)])
    assert found[0] == found[1]
    assert (found[0][7]["prompt"], found[0][7]["reference"]) == (PROMPTS[7]["prompt"], "7")
    (completion,) = fleetx.generate("hf", [{"question": "6 x 7?", "solution": 42}])
    assert (completion.reference, completion.prompt[-10:]) == ("42", "assistant\n")


def test_another_reward_is_not_compared_with_the_first_and_an_idle_run_is_told(logged):
    prepare_prompts()
    run = [*GRPO, "Data.Train.dataset.hold_out=0.1"]
    train(*run, "Engine.max_steps=1")
    logged.clear()
    outcome = train(*run, "Model.grpo.reward_weights=0")
    assert outcome.best_checkpoint == outcome.checkpoint
    assert "has not beaten" not in logged.text
    assert logged.text.count("which teaches nothing") == 1


def test_other_answers_are_other_data():
    prepare_prompts()
    train(*GRPO, "Engine.max_steps=1")
    write_lines("prompts.jsonl", [row | {"level": 1} for row in PROMPTS])
    with pytest.raises(fleetx.InputError, match="Its data has changed"):
        train(*GRPO)


def test_an_empty_prompt_is_refused():
    prepare_prompts()
    write_csv("rows.csv", [{"question": "6 x 7?", "level": 1}, {"question": " ", "level": 1}])
    with pytest.raises(fleetx.InputError, match=r"rows\.csv:3: the prompt is empty"):
        train(*GRPO, "Data.Train.dataset.input_dir=rows.csv")


def test_exact_match_needs_the_right_answers():
    prepare_prompts()
    write_lines("prompts.jsonl", [{"prompt": row["prompt"]} for row in PROMPTS])
    with pytest.raises(
        fleetx.InputError, match=r"prompts\.jsonl:1: an exact match needs the right"
    ):
        train(*GRPO, "Model.grpo.rewards=ExactMatch")


def greedy_answers(folder, chats):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    for messages in chats:
        given = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**given, max_new_tokens=9, do_sample=False, eos_token_id=ends)
        yield tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def test_exact_match_validates_picks_the_best_and_is_evaluated_again():
    prepare_chats()
    write_lines("held_out.jsonl", [*CHATS[:5], {"messages": [user("1 green"), assistant("No")]}])
    keys = ["Data.Eval.dataset.input_dir=held_out.jsonl", "Optimizer.lr.learning_rate=0.02"]
    outcome = train(*CHAT, *EXACT, *keys, "Engine.num_train_epochs=6")
    scores, steps = column("exact_match", split="eval"), column("step", split="eval")
    assert scores[0] == 0 < scores[-1] < 1
    best = int(outcome.best_checkpoint.name.removeprefix("step_"))
    assert scores[steps.index(best)] == max(scores)

    fleetx.convert("out", "trained", "hf")
    chats, lines = (
        lines_in("held_out.jsonl"),
        lines_in(f"out/answers/eval_step_{outcome.step}.jsonl"),
    )
    expected = greedy_answers("trained", [row["messages"][:-1] for row in chats])
    for line, row, answer in zip(lines, chats, expected, strict=True):
        *prompt, right = row["messages"]
        assert (line["prompt"], line["reference"]) == (prompt, right["content"])
        assert line["answer"] == answer
        assert line["scores"] == {"exact_match": answer.strip() == right["content"]}
    assert scores[-1] == pytest.approx(sum(x["scores"]["exact_match"] for x in lines) / 6)

    for data in (None, "held_out.jsonl"):
        assert fleetx.evaluate("out", data)["exact_match"] == scores[-1]
        assert lines_in("out/answers.jsonl") == lines


def test_pairs_are_scored_against_the_chosen_answer():
    prepare_chats()
    train(*DPO, "Data.Train.dataset.hold_out=0.2", f"Model.metric.eval.name={__name__}.length")
    lines = lines_in("out/answers/eval_step_0.jsonl")
    assert len(lines) == 4
    assert all(line["reference"].startswith("on the wall") for line in lines)
    assert column("length", split="eval")[0] == sum(len(line["answer"]) for line in lines) / 4


def test_eval_imports_a_runs_functions_only_if_they_are_named(logged, monkeypatch):
    prepare_prompts()
    rewards = "Model.grpo.rewards=[tests.rl.parity,tests.rl.sometimes]"
    train(*GRPO, rewards, "Model.grpo.reward_weights=[2, 3]", "Data.Train.dataset.hold_out=0.2")
    named = fleetx.api.as_config("out", [rewards], with_splits=True)
    assert fleetx.evaluate(named)["reward"] == column("reward", split="eval")[-1]

    monkeypatch.delattr(rl, "parity")
    results = fleetx.evaluate("out", "prompts.jsonl")
    assert (results["exact_match"], results["examples"]) == (0, 20)
    assert results["completion_length"] <= 6
    assert "reward" not in results
    assert f"pass -o '{rewards}'" in logged.text
    assert fleetx.evaluate("hf", "prompts.jsonl").keys() == results.keys()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([*CHAT, *EXACT], "scores the answers to held-out rows, but there are none"),
        (EXACT, "scores answers, but GPTDataset has no prompts"),
        ([*CHAT, "Model.metric.eval.name=Accuracy"], "set Model.metric.eval.name to ExactMatch"),
        ([*CHAT, "Model.metric.eval.name=ExactMach"], "did you mean ExactMatch"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(keys, message):
    prepare_chats()
    with pytest.raises(fleetx.InputError, match=message):
        train(*keys)
