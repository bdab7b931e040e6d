"""Real weights and real text, against figures from PyTorch."""

import pytest

import fleetx
from tests.helpers import ROOT, column

# transformers' distilgpt2 under torch.optim.AdamW, on the start of tiny Shakespeare.
LOSSES = [
    4.7829484939575195, 4.686879634857178, 4.782046318054199, 5.031208515167236, 4.776034832000732,
    4.573943614959717, 4.52863883972168, 4.748519420623779, 4.818804740905762, 4.591943264007568,
]  # fmt: skip
GRADIENT_NORMS = [
    15.37533636983081, 11.552479841244226, 11.576014827748295, 10.622493742783876,
    12.392481716521518, 10.932151197243067, 10.379453083796383, 9.410739429199754,
    9.926071790953545, 9.78785096257354,
]  # fmt: skip
FINETUNE = ROOT / "projects/gpt/continue_distilgpt2.yaml"


def shakespeare(public_data):
    text = public_data / "tinyshakespeare/input.txt"
    return [f"Data.Train.dataset.input_dir={text}", "Engine.save_load.output_dir=out"]


def assert_matches_pytorch(out="out"):
    assert column("loss", out) == pytest.approx(LOSSES, abs=5e-4)
    assert column("grad_norm", out) == pytest.approx(GRADIENT_NORMS, rel=0.005)


@pytest.mark.usefixtures("both_paths")
def test_distilgpt2_trains_as_in_pytorch(public_data):
    fleetx.train(fleetx.load_config(FINETUNE, shakespeare(public_data)))
    assert_matches_pytorch()


@pytest.mark.slow
def test_tiny_shakespeare_reaches_nanogpts_loss(public_data):
    recipe = ROOT / "projects/gpt/shakespeare.yaml"
    assert fleetx.train(fleetx.load_config(recipe, shakespeare(public_data))).losses["eval"] <= 1.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_124M", "gpt_345M"])
def test_a_full_size_configuration_learns_within_memory(name):
    short = "Engine={max_steps: 2, eval_iters: 0, test_iters: 0, save_load: {output_dir: out}}"
    fleetx.train(fleetx.load_config(name, [short, "Optimizer.lr.warmup_rate=0"]))
    first, second = column("loss")
    assert second < first == pytest.approx(10.9, abs=0.3)
    assert column("memory_gib")[-1] < 12
