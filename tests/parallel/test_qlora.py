"""LoRA on a quantized base on two ranks against one process. Their shards cut blocks of 32."""

from pathlib import Path

import pytest

from tests.families import peer_of
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, MODES

pytestmark = pytest.mark.layouts

RUN = ["Model.lora={rank: 3, base_type: int4}", "Engine.max_steps=2", "Global.micro_batch_size=1"]
RUN += ["Engine.sample_prompts=[green]", "Generation.max_dec_len=3"]
MODELS = {"latent": "deepseek_v3", "dense": "one key head of its own size"}
LAYOUTS = MODES | {"ep": EP, "recomputed-3": [*MODES["sharding-3"], "Model.use_recompute=true"]}
CASES = [("latent", mode) for mode in ("mp", "ep", "sharding-1", "sharding-3", "sep")]
CASES += [("dense", mode) for mode in ("mp-sequence", "pp", "sharding-2", "recomputed-3")]


def case(model, mode=None):
    return Case(f"{model} {mode}", [*RUN, f"Model.pretrained={model}", *LAYOUTS.get(mode, [])])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("qlora"))
        for model, family in MODELS.items():
            peer_of(family, folder=model)
        run_cases(1, [case(model) for model in MODELS])
        run_cases(2, [case(model, mode) for model, mode in CASES])
        return Path.cwd()


@pytest.mark.parametrize(("model", "mode"), CASES)
def test_a_layout_makes_the_run_of_one_process(folder, model, mode):
    assert_same_run(folder / f"{model} {mode}", folder / f"{model} None")
