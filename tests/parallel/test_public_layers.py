"""Users' modules on `fleetx.nn`: the manual's, and one that mixes in Paddle's stock layers."""

import json
from pathlib import Path

import pytest

import fleetx
from fleetx.cli import main
from tests.helpers import SMALL, code_in, column, small_config, tensors, train
from tests.parallel.jobs import Case, assert_same_run, run_cases

STOCK = """
import paddle
import counting

class Block(counting.Block):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extra, self.drop = paddle.nn.Linear(32, 32), paddle.nn.Dropout(DROPOUT)

    def forward(self, x, context):
        return super().forward(x + self.drop(self.extra(x)), context)

class Module(counting.Counting):
    def build_model(self):
        original, counting.Block = counting.Block, Block
        try:
            return super().build_model()
        finally:
            counting.Block = original
"""
RUN = ["Model.num_layers=3", "Global.micro_batch_size=1", "Optimizer.epsilon=1e-4"]
MP, PP = "Distributed.mp_degree=2", "Distributed.pp_degree=2"
SEQUENCE, RECOMPUTE = "Model.sequence_parallel=true", "Model.use_recompute=true"
ZERO_3 = "Distributed.sharding={sharding_degree: 2, sharding_stage: 3}"
LAYOUTS = {
    "mp": [MP],
    "sequence": [MP, SEQUENCE, RECOMPUTE],
    "pp": [PP],
    "zero-3": [ZERO_3],
}
MANUALS = "Model.module=counting.Counting"


def write_modules(folder=Path()):
    (folder / "counting.py").write_text(code_in("docs/modules.md", "python")[2])
    for name, dropout in (("stock", "0.0"), ("stock_dropout", "0.3")):
        (folder / f"{name}.py").write_text(STOCK.replace("DROPOUT", dropout))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    write_modules(folder)
    modules = {"manual": MANUALS, "stock": "Model.module=stock.Module"}
    for ranks, layouts in ((1, {"one": []}), (2, LAYOUTS)):
        cases = [
            Case(f"{kind} {name}", [*RUN, module, *keys])
            for kind, module in modules.items()
            for name, keys in layouts.items()
        ]
        run_cases(ranks, cases, folder)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["manual", "stock"])
def test_a_layout_makes_the_run_of_one_process(runs, kind, layout):
    assert_same_run(runs / f"{kind} {layout}", runs / f"{kind} one")


def test_recompute_repeats_the_masks_of_a_stock_dropout():
    write_modules()
    module = "Model.module=stock_dropout.Module"
    run_cases(1, [Case("kept", [*RUN, module]), Case("again", [*RUN, module, RECOMPUTE])])
    assert_same_run("again", "kept")


def test_the_manuals_model_learns_to_count():
    write_modules()
    train(MANUALS, "Engine.max_steps=100")
    assert column("loss")[-1] < 0.1 * column("loss")[0]


def test_a_spec_gives_a_plan_and_an_automatic_micro_batch(capsys, logged):
    write_modules()
    train(MANUALS, "Global.micro_batch_size=auto", "Engine.max_steps=1")
    assert "micro-batch 4 x" in logged.text and "TFLOP/s" in logged.text
    assert main(["plan", "-c", str(SMALL), "-o", MANUALS, "--device", "cpu", "--json"]) == 0
    (planned,) = {x["weights_gib"] for x in json.loads(capsys.readouterr().out)}
    assert planned * 2**30 == sum(x.nbytes for name, x in tensors().items() if "/" not in name)


def test_an_axis_that_the_module_does_not_declare_is_refused():
    write_modules()
    with pytest.raises(fleetx.InputError, match=r"sep_degree is above 1.*splits_model"):
        fleetx.train(small_config(MANUALS, "Distributed.sep_degree=2", ranks=2))
