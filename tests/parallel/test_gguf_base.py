"""QLoRA from a GGUF file's own blocks on two ranks, against one process."""

from pathlib import Path

import pytest

import fleetx
from tests.gguf_models import save
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, MODES

pytestmark = [pytest.mark.layouts, pytest.mark.slow]

RUN = ["Model.lora={rank: 3, base_type: int4}", "Engine.max_steps=2", "Global.micro_batch_size=1"]
MODELS = {"hybrid": "qwen3_5_moe", "gemma": "gemma4_text"}
CASES = [("hybrid", "mp"), ("hybrid", "ep"), ("hybrid", "sharding-3"), ("gemma", "mp")]


def case(model, mode=None):
    layout = (MODES | {"ep": EP}).get(mode, [])
    return Case(f"{model} {mode}", [*RUN, f"Model.pretrained={model}.gguf", *layout])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("gguf_base"))
        for model, name in MODELS.items():
            save(name, wide=True)
            fleetx.convert("hf", f"{model}.gguf", "gguf", tokenizer="bytes", dtype="q4_0")
        run_cases(1, [case(model) for model in MODELS])
        run_cases(2, [case(model, mode) for model, mode in CASES])
        return Path.cwd()


@pytest.mark.parametrize(("model", "mode"), CASES)
def test_a_layout_makes_the_run_of_one_process(folder, model, mode):
    assert_same_run(folder / f"{model} {mode}", folder / f"{model} None")
