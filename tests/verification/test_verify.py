import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from fleetx import InputError, load_config
from fleetx.cli import main
from fleetx.config.loader import load_config_for_any_launch
from fleetx.config.parallel import Degrees
from fleetx.objectives.pretrain import Pretrain
from fleetx.verification.trial import shrunk
from tests.helpers import ROOT

SHIPPED = [
    path.relative_to(ROOT)
    for folder in ("configs", "projects/gpt", "projects/chessformer/configs")
    for path in sorted(ROOT.glob(f"{folder}/*.yaml"))
    if path.stem not in ("gpt_eval", "gpt_eval_lambada", "gpt_generate")
]
QUICK = "configs/gpt_175B.yaml"
slow = pytest.mark.slow


@pytest.fixture
def verify(capsys):
    def run(file, *overrides):
        code = main(["verify", "-c", str(file), *["-o"] * bool(overrides), *overrides])
        return code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "path", [str(x) if str(x) == QUICK else pytest.param(str(x), marks=slow) for x in SHIPPED]
)
def test_a_shipped_configuration_passes(verify, path):
    recipe, keys = Path(path).stem.removesuffix("_full"), []
    if recipe in ("sft", "dpo", "grpo", "distill", "classify"):
        keys.append("Model.pretrained=HuggingFaceTB/SmolLM2-135M")
    if recipe == "distill":
        keys.append("Model.teacher.pretrained=HuggingFaceTB/SmolLM2-360M-Instruct")
    code, text = verify(ROOT / path, *keys)
    assert code == 0, text
    assert all(words in text for words in ("Shrunk:", "resumed on 2 ranks", "NCCL", "PASSED"))
    assert not list(Path().iterdir())


@slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gpt_175B", ["Model.virtual_pp_degree=3", "Distributed={mp_degree: 1, sep_degree: 2}"]),
        ("gpt_finetune", ["Model.lora.rank=8", "Data.Train.dataset.name=STSB"]),
        ("gpt_instruct", ["Distributed.sharding={sharding_degree: 4, sharding_stage: 3}"]),
    ],
)
def test_further_modes_pass(verify, name, overrides):
    code, text = verify(name, *overrides)
    assert code == 0, text


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        pytest.param("Sound", 0, "uses Paddle's dropout or a batch norm", marks=slow),
        (
            "ScalesOneGradientByTheRanks",
            1,
            "configured: the gradient of last.weight differs in step 1",
        ),
        pytest.param("AveragesEachMicroBatch", 1, "the gradient of weight differs", marks=slow),
        pytest.param("FailsOnTheSecondRank", 1, "IndexError: list index", marks=slow),
    ],
)
def test_a_users_module(verify, name, code, words):
    Path("own.yaml").write_text(f"Model: {{module: tests.verification.planted.{name}}}")
    found, text = verify("own.yaml", "Distributed.dp_degree=4")
    assert (found, words in text) == (code, True), text


def test_bad_input_is_no_verdict_and_nothing_goes_to_swanlab(capsys):
    overrides = ["Data.Train.dataset.input_dir=absent.csv", "Engine.swanlab.enable=true"]
    chess = ROOT / "projects/chessformer/configs/tiny.yaml"
    assert main(["verify", "-c", str(chess), "-o", *overrides]) == 2
    out, err = capsys.readouterr()
    assert err.endswith("error: absent.csv does not exist\n")
    assert re.search("Engine.swanlab.enable +True -> False", out) and "FAILED" not in out


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([1, 2, 4]), min_size=7, max_size=7), st.sampled_from([4, 32, 96]))
def test_the_small_copy_loads_and_has_the_same_modes(degrees, batch):
    dp, sharding, mp, pp, sep, virtual, micro = degrees
    overrides = [
        f"Distributed={{dp_degree: {dp}, mp_degree: {mp}, pp_degree: {pp}, sep_degree: {sep}}}",
        f"Distributed.sharding={{sharding_degree: {sharding}, sharding_stage: 3}}",
        f"Model={{virtual_pp_degree: {virtual}, no_recompute_layers: [90]}}",
        f"Global={{global_batch_size: {batch * dp * sharding}, micro_batch_size: {micro}}}",
    ]
    try:
        config = load_config_for_any_launch("gpt_175B", overrides)
    except InputError:
        assume(False)
    large = Degrees.of(config)
    config = Pretrain.small_copy(shrunk(config), Path(tempfile.mkdtemp(dir=".")))
    Path("config.yaml").write_text(config.as_yaml())
    small = load_config("config.yaml", ranks=Degrees.of(config).ranks)
    assert Degrees.of(small).above_one().keys() == large.above_one().keys()
    assert (Degrees.of(small).virtual > 1) == (large.virtual > 1)
    assert small.model.sequence_parallel and small.model.use_recompute
    assert small.distributed.sharding.sharding_stage == 3
    assert small.global_.global_batch_size % 2 == 0


def test_weights_that_cannot_be_read_are_not_replaced_by_another_architecture():
    def copy(*overrides):
        config = load_config("gpt_finetune", ["Model.pretrained=./absent", *overrides])
        return Pretrain.small_copy(shrunk(config), Path())

    with pytest.raises(InputError, match=r"absent.* describe their model with Model\.architecture"):
        copy()
    assert copy("Model.architecture=llama").model.architecture == "llama"
