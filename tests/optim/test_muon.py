"""Muon against its formula and against PyTorch, and the warmup-stable-decay schedule."""

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx.distributed.whole_matrices import _spread
from fleetx.ops.optimizer import orthogonalize
from tests.helpers import (
    assert_same_bits,
    column,
    relative_error,
    saved_steps,
    small_config,
    tensors,
    train,
)
from tests.models.test_families import loaded
from tests.peers import random_model

RATE, DECAY, CLIP = 3e-3, 0.1, 0.5  # those of small.yaml
STABLE = "Optimizer.lr={name: WarmupStableDecay, learning_rate: 0.01, warmup: 0.25, decay: 4}"


def newton_schulz(update):
    x = update / update.norm().clamp(min=1e-7)
    x = x.T if update.shape[0] > update.shape[1] else x
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if update.shape[0] > update.shape[1] else x


class FormulaMuon:
    def __init__(self, matrices):
        self._means = {matrix: torch.zeros_like(matrix) for matrix in matrices}

    @torch.no_grad()
    def step(self):
        for weight, mean in self._means.items():
            mean.copy_(0.95 * mean + 0.05 * weight.grad)
            update = newton_schulz(0.05 * weight.grad + 0.95 * mean)
            weight.copy_(
                (1 - RATE * DECAY) * weight - RATE * 0.2 * max(weight.shape) ** 0.5 * update
            )


def torchs_muon(matrices):
    return torch.optim.Muon(matrices, RATE, DECAY, adjust_lr_fn="match_rms_adamw")


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("shape", [(3, 40, 17), (1, 17, 40), (2, 33, 33), (1, 600, 500)])
def test_orthogonalization_is_the_formula_in_float64(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = [0.7 * newton_schulz(x) for x in torch.tensor(values, dtype=torch.float64)]
    found = orthogonalize(paddle.to_tensor(values), 1e-7, 0.7)
    assert relative_error(found, torch.stack(expected)) < 1e-5
    assert not orthogonalize(paddle.zeros(shape), 1e-7, 1).any()


@pytest.mark.parametrize(
    ("muon", "dtype", "of_weights", "of_updates"),
    [(FormulaMuon, torch.float64, 1e-5, 1e-3), (torchs_muon, torch.float32, 1e-3, 0.05)],
    ids=["the formula", "torch.optim.Muon in bfloat16"],
)
def test_four_steps_of_a_llama_match(muon, dtype, of_weights, of_updates):
    """There Q, K, V, the gate and the up matrix are tensors of their own."""
    from fleetx.distributed.mesh import Layout
    from fleetx.objectives.pretrain import Pretrain

    peer = random_model().to(dtype)
    keys = ["Model.pretrained=hf", "Data.Train.dataset.max_seq_len=16", "Optimizer.epsilon=1e-4"]
    train(*keys, "Optimizer.name=Muon", "Engine.max_steps=4")
    fleetx.convert("out", "stepped", "hf")
    named = dict(peer.named_parameters())
    before = {name: x.detach().clone() for name, x in named.items()}
    groups = [
        {"params": [x for name, x in named.items() if x.ndim == 2 and ".layers." not in name]},
        {"params": [x for x in named.values() if x.ndim == 1], "weight_decay": 0},
    ]
    optimizers = (
        muon([x for name, x in named.items() if name.endswith("proj.weight")]),
        torch.optim.AdamW(groups, RATE, (0.9, 0.95), 1e-4, DECAY),
    )
    samples = Pretrain(small_config(*keys), Layout()).build_data("train")
    for step in range(4):
        batch = samples.batch(range(4 * step, 4 * step + 4))
        tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
        peer.zero_grad()
        torch.nn.functional.cross_entropy(peer(tokens).logits.mT, labels).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), CLIP)
        for optimizer in optimizers:
            optimizer.step()
    for name, found in loaded("stepped").state_dict().items():
        expected, start = named[name].detach(), before[name]
        assert (found - expected).abs().max() < of_weights, name
        assert relative_error(found - start, expected - start) < of_updates, name


def test_a_muon_run_resumes_bit_for_bit_and_holds_one_value_per_hidden_weight(any_ranks):
    train("Optimizer.name=Muon", "Engine.max_steps=3")
    train("Optimizer.name=Muon")
    train("Optimizer.name=Muon", out="unbroken")
    assert_same_bits(tensors(), tensors("unbroken"))
    block = "gpt.decoder.layers.0.linear1"
    state = {
        name.removeprefix(block) for name in tensors() if name.startswith(block) and "/" in name
    }
    assert state == {".weight/velocity", ".bias/moment1", ".bias/moment2"}


@given(
    st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), min_size=1), st.integers(1, 9)
)
def test_no_rank_has_more_than_one_matrix_above_another(shapes, ranks):
    owners, _ = _spread(shapes, ranks, lambda rows, columns: rows * columns)
    costs = np.prod(shapes, axis=1)
    assert np.ptp(np.bincount(owners, costs, ranks)) <= costs.max()


def test_wsd_rises_stays_and_falls():
    train(STABLE, "Optimizer.lr.min_lr=0.002", "Engine.max_steps=8")
    assert column("lr") == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01, 0.008, 0.006, 0.004])


def test_a_wsd_run_is_extended_or_branched_as_if_it_had_been_planned_so(logged):
    def run(out, steps, *more):
        keep = "Engine.save_load.keep_last=1"
        train(STABLE, keep, f"Engine.max_steps={steps}", *more, out=out)
        return tensors(out)

    run("short", 8)
    assert saved_steps("short") == [4, 8]
    stable = "Engine.save_load.ckpt_dir=short/checkpoints/step_00000004"
    in_steps = "Optimizer.lr.warmup=2"
    assert_same_bits(run("extended", 24, stable), run("long", 24, in_steps))
    run("endless", 5, in_steps, "Optimizer.lr.decay=0")
    branch = run("branch", 9, "Engine.save_load.ckpt_dir=endless", in_steps)
    assert_same_bits(branch, run("planned", 9, in_steps))
    assert "decay" not in "".join(x.message for x in logged.records if x.levelname == "WARNING")
    run("short", 12)
    assert "began to decay after step 4, and now changes course" in logged.text
    assert saved_steps("short") == [4, 8, 12]  # before each decay, and the last
