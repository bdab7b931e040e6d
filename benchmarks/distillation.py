"""Distillation: steps against TRL's for `make bench`, and as a program against plain training.

The program trains a pruned model on the start of WikiText's validation text in each way. It then
scores the start of the test text, and Shakespeare, which no run has seen.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.jobs import BATCH, MODEL, OUTPUT, ROWS, random_message
from benchmarks.report import print_table
from benchmarks.turns import end_turn

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_STEPS = 20
# The least and the most. With the template's system prompt, a chat has about 165 tokens.
_QUESTION_WORDS, _ANSWER_WORDS = (24, 48), (70, 130)
_WAYS: dict[str, dict[str, Any]] = {
    "plain": {"objective": "pretrain", "distill": None},
    "distill": {},
    "mixed": {"distill": {"label_weight": 0.5}},
}
_SAMPLES, _LENGTH = 4, 256  # of a step in the comparison


def write_chats() -> None:
    chance = random.Random(0)
    with Path(ROWS).open("w") as file:
        for _ in range(BATCH * _STEPS):
            question = random_message(chance, "user", chance.randint(*_QUESTION_WORDS))
            answer = random_message(chance, "assistant", chance.randint(*_ANSWER_WORDS))
            print(json.dumps({"messages": question + answer}), file=file)


def step_fleetx(lora: bool, bfloat16: bool, model: str = MODEL, teacher: str = TEACHER) -> None:
    import fleetx

    write_chats()
    engine = {"mix_precision": {"enable": bfloat16}, "logging_freq": 1}
    config = {
        "_base_": "distill" if lora else "distill_full",
        "Global": {"global_batch_size": BATCH, "micro_batch_size": BATCH},
        "Engine": engine | {"save_load": {"output_dir": OUTPUT}},
        "Model": {"pretrained": model, "teacher": {"pretrained": teacher}},
        "Data": {"Train": {"dataset": {"input_dir": ROWS, "hold_out": 0}}},
    }
    fleetx.train(config, callbacks=[lambda event: end_turn(1)])


def step_trl(lora: bool, bfloat16: bool, model: str = MODEL, teacher: str = TEACHER) -> None:
    import transformers

    from benchmarks.trl_job import Turns, trainer_for

    write_chats()
    settings = {"per_device_train_batch_size": BATCH, "bf16": bfloat16}
    settings["teacher_model_init_kwargs"] = {"dtype": "bfloat16" if bfloat16 else "float32"}
    more = {"teacher_model": teacher, "callbacks": [Turns()]}
    more |= {"processing_class": transformers.AutoTokenizer.from_pretrained(model)}
    more |= {} if lora else {"peft_config": None}
    trainer_for("distill", model, ROWS, OUTPUT, settings, **more).train()


def write_texts(folder: Path, characters: int) -> list[Path]:
    """The text to train on, and then those to score."""
    from fleetx.data.evaluation_sets import detokenize_wikitext

    public = Path(os.environ.get("FLEETX_DATA", "data"))
    valid, test = (public / f"wikitext-103/wiki.{x}.tokens" for x in ("valid", "test"))
    texts = {
        "wiki": detokenize_wikitext(valid.read_text("utf-8")),
        "WikiText": detokenize_wikitext(test.read_text("utf-8"))[:characters],
        "Shakespeare": (public / "tinyshakespeare/input.txt").read_text()[: characters // 2],
    }
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, "utf-8")
    return [folder / f"{name}.txt" for name in texts]


def train(way: str, rate: float, options: argparse.Namespace, text: Path) -> str:
    """Each way gets the same samples in the same order. Returns the run's folder."""
    import fleetx

    output = str(text.parent / f"{way}-{rate:g}")
    steps = max(1, options.tokens // (_SAMPLES * _LENGTH))
    teacher = None if way == "plain" else {"pretrained": options.teacher}
    dataset = {"input_dir": str(text), "hold_out": 0, "max_seq_len": _LENGTH}
    config = {
        "_base_": "distill_full",
        "Global": {"global_batch_size": _SAMPLES},
        "Engine": {"max_steps": steps, "save_load": {"output_dir": output, "save_steps": -1}},
        "Model": {"pretrained": options.student, "teacher": teacher, **_WAYS[way]},
        "Data": {"Train": {"dataset": dataset}},
        "Optimizer": {"lr": {"learning_rate": rate}},
    }
    fleetx.train(config)
    return output


def perplexities(model: str, texts: list[Path]) -> list[str]:
    import fleetx

    windows = f"Offline_Eval={{max_seq_len: {_LENGTH}, overlapping_eval: {_LENGTH}}}"
    keys = [windows, f"Engine.save_load.output_dir={texts[0].parent / 'scores'}"]
    return [f"{fleetx.evaluate(fleetx.api.as_config(model, keys), x)['ppl']:.2f}" for x in texts]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.distillation", description=__doc__)
    parser.add_argument("student", help="the pruned model")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=200_000, help="that each run trains on")
    parser.add_argument("--ways", nargs="+", choices=_WAYS, default=["plain", "distill"])
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-4], help="each way tries all")
    parser.add_argument("--characters", type=int, default=100_000, help="of WikiText to score")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text, *scored = write_texts(Path(folder), options.characters)
        given = {"teacher": options.teacher, "pruned": options.student}
        rows = [[name, "", *perplexities(model, scored)] for name, model in given.items()]
        for way, rate in ((way, rate) for way in options.ways for rate in options.rates):
            rows.append([way, f"{rate:g}", *perplexities(train(way, rate, options, text), scored)])
    print_table(["Model", "Rate", *(f"Perplexity on {x.stem}" for x in scored)], rows)


if __name__ == "__main__":
    main()
