"""What `plan` and `train` advise when a run does not fit, and the costs behind that."""

import json
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from fleetx import InputError, load_config
from fleetx.cli import main
from fleetx.cli.plan import describe_workload
from fleetx.distributed.mesh import Layout
from fleetx.engine.preflight import preflight
from fleetx.objectives.pretrain import Pretrain
from fleetx.planner import memory
from fleetx.planner.candidates import Candidates
from fleetx.planner.devices import GPUS, cpu
from fleetx.planner.search import estimates, valid_layouts
from fleetx.planner.stages import Stages
from tests import finetuning
from tests.helpers import small_config, train
from tests.peers import random_gpt2

GIB = 2**30
LAYERS, WIDTH, INNER, TOKENS, KEYS = 32, 4096, 14336, 128256, 1024  # Llama 3 8B's shape
BLOCKS = LAYERS * WIDTH * (2 * WIDTH + 2 * KEYS + 3 * INNER)
TABLES = 2 * TOKENS * WIDTH
OFFLOAD = "Distributed.sharding.sharding_offload=true"


@pytest.fixture(autouse=True)
def model_without_weights(in_scratch_folder):
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": INNER}
    sizes |= {"vocab_size": TOKENS, "num_attention_heads": 32, "num_key_value_heads": 8}
    Path("8B").mkdir()
    keys = {"model_type": "llama", "max_position_embeddings": 8192, **sizes}
    Path("8B/config.json").write_text(json.dumps(keys))


@pytest.fixture
def plan(capsys):
    def run(recipe, *arguments):
        code = main(["plan", "-c", recipe, "--model", "8B", *map(str, arguments)])
        return capsys.readouterr().out, code

    return run


def advice_in(text):
    """Each remedy's arguments, by its title."""
    return {x: shlex.split(words) for x, words in re.findall(r"\n  (.+): .+\n    (-o .+)", text)}


def estimate(recipe, *overrides, device=GPUS["H100"]):
    config = load_config(recipe, ["Model.pretrained=8B", "Global.micro_batch_size=1", *overrides])
    work = describe_workload(config, device)
    return estimates(work, Candidates.of([work.configured]))[0]


@pytest.mark.parametrize(
    ("recipe", "machine", "titles"),
    [
        ("sft_full", "--device RTX4090 --devices 2", ["Offload", "LoRA"]),
        ("sft_full", "--device RTX4090 --devices 2 --host-memory 16", ["LoRA"]),
        ("sft_full", "--device RTX4090 --memory 12", ["LoRA on a 4-bit base"]),
        ("sft", "--device cpu --memory 8", ["A 4-bit base"]),
        ("grpo", "--device RTX4090 --memory 16", ["a 4-bit base"]),
        ("distill", "--teacher 8B --device RTX4090", ["a teacher in"]),
    ],
)
def test_each_remedy_fits_when_it_is_pasted(plan, recipe, machine, titles):
    text, code = plan(recipe, *machine.split())
    advice = advice_in(text)
    assert code == 1 and all(any(title.lower() in x.lower() for x in advice) for title in titles)
    assert ("Offload" in text) == ("Offload" in titles) or "--memory" in machine
    for arguments in advice.values():
        assert plan(recipe, *machine.split(), *arguments, "--top", 1)[1] == 0
    shares = [int(x) for x in re.findall(r"^ +[a-z]+ +[\d.,]+ [GM]iB +(\d+)%$", text, re.MULTILINE)]
    assert len(shares) == 5 and sum(shares) == pytest.approx(100, abs=2)


def test_lora_in_bfloat16_fits_one_rtx_4090(plan):
    assert plan("sft", "--device", "RTX4090")[1] == 0


def test_a_refused_run_starts_with_each_of_its_remedies(monkeypatch):
    finetuning.write_lines("lessons.jsonl", finetuning.LESSONS)
    random_gpt2(n_embd=256)  # wide enough for LoRA to save much
    run = [*finetuning.INSTRUCT, "Engine.max_steps=1"]
    work = describe_workload(small_config(*run), cpu(1))
    state = estimates(work, Candidates.of([work.configured]))[0].memory["optimizer"]
    monkeypatch.setattr(memory, "CPU_RUNTIME", 0)
    monkeypatch.setattr("fleetx.engine.preflight.device_memory", lambda _: state)
    with pytest.raises(InputError, match="training takes") as refusal:
        train(*run)
    assert any("LoRA" in title for title in advice_in(str(refusal.value)))
    for number, (_, *overrides) in enumerate(advice_in(str(refusal.value)).values()):
        assert train(*run, *overrides, out=f"out{number}").step == 1


def test_a_run_that_needs_only_smaller_passes_is_told_no_more(monkeypatch):
    monkeypatch.setattr(memory, "CPU_RUNTIME", 0)
    monkeypatch.setattr("fleetx.engine.preflight.device_memory", lambda _: 4 * 2**20)
    run = ["Global={global_batch_size: 256}", "Engine.max_steps=1"]
    with pytest.raises(InputError) as refusal:
        train(*run)
    ((title, (_, *overrides)),) = advice_in(str(refusal.value)).items()
    assert "icro-batches of" in title and train(*run, *overrides).step == 1


def test_offload_moves_16_bytes_of_each_weight_to_the_host(monkeypatch):
    plain, offloaded = estimate("sft_full"), estimate("sft_full", OFFLOAD)
    assert offloaded.host == pytest.approx(16 * (BLOCKS + TABLES), rel=1e-3) and not plain.host
    assert offloaded.memory["gradients"] == offloaded.memory["optimizer"] == 0
    buffers = 4 * (TABLES / 2 + 2 * BLOCKS / LAYERS)
    assert offloaded.memory["other"] > 2 * GIB + buffers
    assert offloaded.seconds > plain.seconds + 8 * 4 * (BLOCKS + TABLES) / 25e9
    assert estimate("sft_full", OFFLOAD, device=cpu(1)).host == 0

    module = Pretrain(small_config(OFFLOAD), Layout())
    small_host = replace(GPUS["A100"], host_memory=1000)
    monkeypatch.setattr("fleetx.engine.preflight._own_device", lambda _: small_host)
    with pytest.raises(InputError, match="share of the host for"):
        preflight(module, module.build_data("train"))


@pytest.mark.parametrize(("base_type", "each"), [("int8", 34 / 32), ("int4", 18 / 32)])
def test_a_quantized_base_takes_the_bytes_of_its_blocks(base_type, each):
    plain, packed = estimate("sft"), estimate("sft", f"Model.lora.base_type={base_type}")
    saved = (2 - each) * BLOCKS + (2 - 34 / 32) * TABLES
    assert plain.memory["weights"] - packed.memory["weights"] == pytest.approx(saved)


def test_a_teacher_is_counted_in_its_type_and_divided_as_the_student_is():
    teacher, plain = "Model.teacher.pretrained=8B", estimate("sft")
    taught = estimate("distill", teacher)
    added = taught.memory["weights"] - plain.memory["weights"]
    assert added == pytest.approx(2 * (BLOCKS + TABLES), rel=1e-3)
    assert 1.3 < taught.seconds / plain.seconds < 1.6  # a third pass beside LoRA's two
    packed = estimate("distill", teacher, "Model.teacher.weight_type=int4")
    added = packed.memory["weights"] - plain.memory["weights"]
    assert added == pytest.approx(18 / 32 * BLOCKS + 34 / 32 * TABLES, rel=1e-3)
    assert estimate("distill", teacher, "Model.distill.on_policy=0.5").seconds > taught.seconds

    work = describe_workload(load_config("distill", ["Model.pretrained=8B", teacher]), GPUS["H100"])
    layouts = valid_layouts(work, 4)
    layouts = layouts.take(layouts.pp <= 2)  # beyond that, the tables make the stages unequal
    divisors = layouts.mp * layouts.pp * layouts.sharded_from(3)
    weights = memory.memory_of(work, layouts).weights
    assert weights * divisors == pytest.approx(taught.memory["weights"], rel=0.02)


@pytest.mark.parametrize(("experts", "divisor"), [(4, 2), (3, 1)])
def test_expert_parallelism_divides_a_teacher_whose_experts_it_can_share_out(experts, divisor):
    for name, count in {"student": 4, "teacher": experts}.items():
        keys = json.loads(Path("8B/config.json").read_text())
        keys |= {"model_type": "mixtral", "num_local_experts": count}
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(keys))
    config = load_config("distill", ["Model={pretrained: student, teacher: {pretrained: teacher}}"])
    work = describe_workload(config, GPUS["H100"])
    layouts = valid_layouts(work, 2)
    teacher = Stages.of(work, layouts.take(layouts.ep == 2)).teacher
    assert teacher and {*teacher.experts} == {LAYERS * 3 * WIDTH * INNER * experts / divisor}


def test_no_planned_layout_divides_a_teacher_that_it_does_not_suit():
    Path("odd").mkdir()
    sizes = {"num_hidden_layers": 2, "hidden_size": 60, "num_attention_heads": 6}
    keys = {"model_type": "llama", "intermediate_size": 64, "vocab_size": TOKENS, **sizes}
    Path("odd/config.json").write_text(json.dumps(keys))
    config = load_config("distill", ["Model={pretrained: 8B, teacher: {pretrained: odd}}"])
    layouts = valid_layouts(describe_workload(config, GPUS["H100"]), 8)
    assert set(layouts.mp * layouts.sep) == set(layouts.pp) == {1, 2}


def test_rollouts_count_their_completions_their_cache_and_their_reference():
    prompts = "Data.Train.dataset.max_seq_len=100"
    same_tokens = estimate("sft", f"Data.Train.dataset.max_seq_len={100 + 8 * 512}")
    rolled = estimate("grpo", prompts)
    assert rolled.memory == pytest.approx(same_tokens.memory, rel=0.01)
    weights_read = 512 * 2 * (BLOCKS + TABLES) / GPUS["H100"].bandwidth
    assert rolled.seconds > same_tokens.seconds / 2 + weights_read

    many = [prompts, "Global.global_batch_size=64", "Model.use_recompute=true"]
    cache = 64 * 8 * (100 + 512) * LAYERS * 2 * KEYS * 2
    at_once = estimate("grpo", *many, "Generation.batch_size=64")
    assert cache < at_once.memory["activations"] < 1.3 * cache
    assert at_once.seconds < estimate("grpo", *many).seconds

    for recipe, copies in (("grpo", 1), ("grpo_full", 2)):
        free, tied = (estimate(recipe, prompts, f"Model.grpo.beta={x}") for x in (0, 0.1))
        assert math.isclose(tied.memory["weights"], copies * free.memory["weights"])
        assert tied.seconds > free.seconds
