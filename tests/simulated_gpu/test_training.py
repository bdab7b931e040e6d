"""Each job, family and precision on one simulated GPU, against the CPU in float32."""

from pathlib import Path

import pytest

import fleetx
from tests.chats import DPO, PLAIN_PAIRS
from tests.finetuning import CLASSIFY, INSTRUCT, LESSONS, QUANTIZE, ROWS, write_csv, write_lines
from tests.helpers import TEXT, assert_same_bits, column, small_config, tensors, train
from tests.parallel.traps import steps_without_host_waits
from tests.simulated_gpu.runs import CPU, FAMILIES, PRECISIONS, SHORT, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

LORA = "Model.lora.rank=4"
JOBS = {
    "pretrain": lambda family: FAMILIES[family],
    "classify": lambda family: [*CLASSIFY, f"Model.pretrained={family} classifier"],
    "instruct": lambda family: [
        *INSTRUCT,
        f"Model.pretrained={family}",
        "Model.use_recompute=true",
    ],
    "dpo": lambda family: [*DPO, f"Model.pretrained={family}", "Engine.sample_prompts=a"],
    "lora": lambda family: [*INSTRUCT, f"Model.pretrained={family}", LORA],
    # With 8 bits, a last digit that differs in a sum would now and then round to another value.
    "quantize": lambda family: [
        *(*INSTRUCT, f"Model.pretrained={family}", QUANTIZE),
        "Compress.Quantization.activation_bits=16",
    ],
}
OPTIONS = {
    "unfused QKV": ["Model.fuse_attn_qkv=false"],
    "no flash attention": ["Model={use_flash_attn: false, use_recompute: true}"],
    "square logits": ["Global={global_batch_size: 24, micro_batch_size: 24}"],
    "documents": [
        *FAMILIES["llama"],
        "Data.Train.dataset={input_dir: a.jsonl, mask_documents: true}",
    ],
    "windows, QK norm": ["Model={architecture: qwen3, head_dim: 16, sliding_window: 5}"],
    "heads of 6": ["Model={architecture: qwen2, head_dim: 6, num_key_value_heads: 1}"],
    "SGD": ["Optimizer={name: SGD, momentum: 0.9}"],
    "batch norm": ["Model.module=tests.simulated_gpu.faults.WithBatchNorm"],
}


def job(name, family):
    return [*JOBS[name](family), "Engine.max_steps=3"]


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("jobs"))
        write_csv("rows.csv", ROWS)
        write_lines("lessons.jsonl", LESSONS)
        write_lines("pairs.jsonl", PLAIN_PAIRS)
        write_lines("a.jsonl", [{"text": line[: 3 + len(line) % 9]} for line in TEXT.splitlines()])
        for family, keys in FAMILIES.items():
            train(CPU, *keys, "Model.max_position_embeddings=32", out=family)
            # A new head is zero, and so passes no gradient on.
            train(CPU, *CLASSIFY, f"Model.pretrained={family}", out=f"{family} classifier")
            for name in JOBS:
                record(f"{family} {name} cpu", CPU, *job(name, family))
        return Path.cwd()


@pytest.fixture(autouse=True)
def in_shared_folder(shared_folder, in_scratch_folder, monkeypatch):
    monkeypatch.chdir(shared_folder)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_makes_the_cpus_run(name, family, precision, monkeypatch):
    steps_without_host_waits(monkeypatch)
    out = record(f"{family} {name} {precision}", *on_gpu(precision), *job(name, family))
    assert_near(out, Path(f"{family} {name} cpu"), precision)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_makes_the_cpus_run(name):
    reference = record(f"{name} cpu", CPU, *OPTIONS[name])
    for precision in ("float32", "float16 O1", "bfloat16 O2"):
        out = record(f"{name} {precision}", *on_gpu(precision), *OPTIONS[name])
        assert_near(out, reference, precision)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["pretrain", "lora"])
def test_a_resumed_run_with_dropout_has_the_same_bits(name, family, precision, tmp_path):
    keys = [*SHORT, *on_gpu(precision), *job(name, family), "Global.deterministic=true"]
    keys += ["Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}"]
    train(*keys, out=tmp_path / "unbroken")
    train(*keys, "Engine.max_steps=1", out=tmp_path / "resumed")
    train(*keys, out=tmp_path / "resumed")
    assert_same_bits(tensors(tmp_path / "resumed"), tensors(tmp_path / "unbroken"))


@pytest.mark.parametrize("family", FAMILIES)
def test_recompute_repeats_the_dropout_masks(family, tmp_path):
    keys = [*on_gpu("bfloat16 O2"), *FAMILIES[family], "Engine.max_steps=2"]
    keys += ["Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}"]
    train(*keys, out=tmp_path / "kept")
    train(*keys, "Model.use_recompute=true", out=tmp_path / "again")
    assert_same_bits(tensors(tmp_path / "again"), tensors(tmp_path / "kept"))


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_scores_as_on_the_cpu(family, precision):
    keys = job("classify", family)
    found, expected = (
        fleetx.evaluate(small_config(*keys, *device, out=f"{family} classify cpu"))
        for device in (on_gpu(precision), [CPU])
    )
    assert found["loss"] == pytest.approx(expected["loss"], rel=5e-3)


def test_an_overflow_lowers_the_scale_until_steps_go_through(tmp_path):
    keys = "Engine={max_steps: 8, mix_precision: {scale_loss: 4194304}}"
    train(*on_gpu("float16 O2"), keys, out=tmp_path / "out")
    skipped, scales = (column(name, tmp_path / "out") for name in ("found_inf", "loss_scale"))
    assert skipped[0] == 1 and skipped[-1] == 0
    assert scales[-1] == 2**22 / 2 ** sum(skipped)
