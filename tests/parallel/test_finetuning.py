"""Classifiers, instruction tuning, LoRA and quantization on several ranks against one process."""

import re
from pathlib import Path

import pytest

from tests.chats import CHAT, DPO, prepare_chats
from tests.finetuning import CLASSIFY, INSTRUCT, QUANTIZE, prepare, write_lines
from tests.helpers import column, relative_error, tensors, train
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import MODES
from tests.peers import random_model

pytestmark = pytest.mark.layouts

STEPS = ["Global.micro_batch_size=1"]
SAMPLES = ["Engine.sample_prompts=[green, the cat]", "Generation.max_dec_len=6"]
LABELLED = [*CLASSIFY, "Model.metric.train.name=Accuracy", "Data.Test.dataset.input_dir=rows.csv"]
LABELLED += ["Model.pretrained=classifier"]  # a new head is zero, and so passes no gradient on
# With 8 bits, a last digit that differs in a sum would now and then round to another value.
ROUNDED = [
    QUANTIZE,
    "Compress.Quantization={activation_bits: 16, activation_preprocess_type: PACT}",
]
RECOMPUTE = ["Model={use_recompute: true, recompute_granularity: full_attn}"]
JOBS = {
    "classify": [*LABELLED, "Global={global_batch_size: 8, micro_batch_size: 2}"],
    "instruct": [*INSTRUCT, "Model.use_recompute=true"],
    "lora": [*INSTRUCT, "Model.lora.rank=3"],
    "quantize": [*INSTRUCT, *ROUNDED, "Compress.Quantization.pact_alpha=2"],
    "classify, lora": [*LABELLED, "Model.lora.rank=3"],
    "classify, quantize": [
        *(*LABELLED, *ROUNDED, "Engine.max_steps=2"),
        "Compress.Quantization={weight_quantize_type: abs_max, freeze_embedding: true}",
    ],
    "chats": [*CHAT, "Model.pretrained=chatty", "Data.Train.dataset.pack=false", *SAMPLES],
    "dpo": [*DPO, "Model.pretrained=chatty", "Data.Train.dataset.split=[9, 1, 0]"],
    "dpo, blend": [
        *(*DPO, "Model.pretrained=chatty", "Data.Train.dataset.split=[4, 1, 0]"),
        "Data.Train.dataset.input_dir=[{path: pairs.jsonl, weight: 3}, few.jsonl]",
    ],
    "chats, added tokens": [
        *(*CHAT, "Model={pretrained: chatty, added_tokens: [een, tles], lora: {rank: 3}}"),
        "Data.Train.dataset={input_dir: [{path: chats.jsonl, weight: 2}, lessons.jsonl], pack: no}",
    ],
    "dpo lora": [*DPO, "Model={pretrained: chatty, lora: {rank: 3, dropout: 0.2}}", *RECOMPUTE],
    "qwen, lora dropout": [*INSTRUCT, "Model={pretrained: qwen, lora: {rank: 3, dropout: 0.2}}"],
    # With one key head, so that two tensor-parallel ranks share it.
    "qwen, lora": [*INSTRUCT, "Model={pretrained: qwen, lora: {rank: 3}}"],
    "qwen, quantize": [*INSTRUCT, *ROUNDED, "Model.pretrained=qwen", "Engine.max_steps=2"],
    "qwen, classify, lora": [*LABELLED, "Model={pretrained: qwen-classifier, lora: {rank: 3}}"],
}
EXPERTS = ["Engine.balance_loss_weight=0.3", "Model.pretrained=moe"]
JOBS["moe, lora"] = [*INSTRUCT, *EXPERTS, "Model.lora={rank: 3, dropout: 0.2}", *SAMPLES]
MODES = MODES | {"ep": ["Distributed.ep_degree=2"]}
SOME = ("mp-sequence", "pp", "sharding-3")
CASES = [(job, mode) for job in JOBS for mode in (SOME if "," in job else [*MODES][:-1])]
CASES += [("moe, lora", mode) for mode in ("ep", "sep")]


def case(job, mode=None, command="record"):
    overrides = [*STEPS, *JOBS[job], *MODES.get(mode, [])]
    return Case(f"{job} {mode}", overrides, command=command)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("finetuning"))
        random_model("mixtral", "moe")
        prepare_chats()
        Path("hf").rename("chatty")
        pairs = [{"prompt": f"{n}?", "chosen": "a" * n, "rejected": "b"} for n in range(1, 9)]
        write_lines("few.jsonl", pairs)
        prepare()
        train(*CLASSIFY, out="classifier")
        random_model("qwen2", "qwen", num_key_value_heads=1, max_position_embeddings=64)
        train(*CLASSIFY, "Model.pretrained=qwen", out="qwen-classifier")
        run_cases(1, [case(job) for job in JOBS])
        scoring = [case("classify", mode, "evaluate") for mode in ("dp", "pp")]
        run_cases(2, [*(case(job, mode) for job, mode in CASES), *scoring])
        return Path.cwd()


@pytest.mark.parametrize(("job", "mode"), CASES)
def test_a_layout_makes_the_run_of_one_process(folder, job, mode):
    out, reference = folder / f"{job} {mode}", folder / f"{job} None"
    assert_same_run(out, reference)
    found, expected = tensors(out), tensors(reference)
    assert found.keys() == expected.keys()
    for name in (name for name in expected if "_scale" in name):
        assert relative_error(found[name], expected[name]) < 1e-4, name
    if "dpo" in job:
        assert column("reward_margin", out) == pytest.approx(
            column("reward_margin", reference), abs=1e-4
        )
    if job == "dpo, blend":
        for name in ("loss/pairs", "loss/few"):
            assert column(name, out, "eval") == pytest.approx(column(name, reference, "eval"), 1e-4)
    if job == "chats":
        logs = ((x / "train.log").read_text() for x in (out, reference))
        first, second = (re.findall(r"\[sample\].*", log) for log in logs)
        assert first == second != []
    if "classify" in job:
        for split in ("train", "eval", "test"):
            assert column("accuracy", out, split) == column("accuracy", reference, split)
        first, second = ((x / "predictions.csv").read_text().splitlines() for x in (out, reference))
        assert [row.split(",")[:2] for row in first] == [row.split(",")[:2] for row in second]


@pytest.mark.parametrize("mode", ["dp", "pp"])
def test_eval_scores_the_whole_set_once(folder, monkeypatch, mode):
    monkeypatch.chdir(folder)
    (results,) = case("classify", mode).results()
    assert results["examples"] == 22
    for name in ("loss", "accuracy"):
        assert results[name] == pytest.approx(column(name, "classify None", "eval")[-1], abs=1e-4)
