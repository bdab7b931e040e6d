"""GRPO against TRL's trainer and against formulas."""

import copy
import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.engine.trainer import run_training
from fleetx.objectives.grpo import Grpo, advantages_of
from tests import rl
from tests.families import DISTINCT, peer_of
from tests.finetuning import write_lines
from tests.helpers import (
    assert_same_bits,
    column,
    records,
    relative_error,
    small_config,
    tensors,
    train,
)
from tests.rl import GRPO, PROMPTS, draws, prepare_prompts

STEPS, RATE, TEMPERATURE = 4, 0.03, 0.8
IN_ORDER = "Data.Train.dataset.shuffle=false"
PLAIN_STEPS = [
    f"Optimizer={{name: SGD, weight_decay: 0, grad_clip: null, lr: {{learning_rate: {RATE}}}}}",
    f"Engine.max_steps={STEPS}",
]


def our_steps(*overrides):
    """Each step's loss and gradients."""
    steps = []

    def keep(step, train_step, gradients):
        own = {shard.name: read().copy() for shard, read in train_step.own_gradients(gradients)}
        steps.append(((gradients.loss / gradients.count.clip(1)).item(), own))

    run_training(Grpo, small_config(*GRPO, *overrides), keep)
    return steps


def trl_steps(model, settings, rewards):
    """The same, on the completions that our run drew. Also its reports."""
    import datasets
    import trl

    drawn, steps, losses = draws(), [], []

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            now = (group for (step, _), group in drawn.items() if step == self.state.global_step)
            return [ids for group in now for ids in group], None, None

        def training_step(self, *arguments):
            losses.append((loss := super().training_step(*arguments)).item())
            as_weights = copy.deepcopy(model)
            for own, its in zip(as_weights.parameters(), model.parameters(), strict=True):
                own.data = its.grad
            as_weights.save_pretrained(folder := f"gradients{len(steps)}")
            source = open_pretrained(folder, ControlPlane()).weights
            steps.append({x: source.read(Shard.whole(x, s)) for x, s in source.shapes.items()})
            return loss

    settings |= {"per_device_train_batch_size": 16, "num_generations": 4, "max_steps": STEPS}
    settings |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    settings |= {"max_grad_norm": 0, "max_completion_length": 6, "temperature": TEMPERATURE}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"shuffle_dataset": False, "logging_steps": 1, "save_strategy": "no"}
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf", eos_token="<|im_end|>")
    model.config._name_or_path = "hf"  # of the reference
    rows, arguments = datasets.Dataset.from_list(PROMPTS), trl.GRPOConfig("trl", **settings)
    trainer = Given(model, rewards, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return list(zip(losses, steps, strict=True)), trainer.state.log_history[:STEPS]


def prepare_to_stop():
    """A model that ends some of its answers early."""
    model = prepare_prompts(tie_word_embeddings=False)
    end = transformers.AutoTokenizer.from_pretrained("hf").convert_tokens_to_ids("<|im_end|>")
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 3 * model.model.embed_tokens.weight.std()
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[end, 0] = 2.5
    model.save_pretrained("hf")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"num_iterations": 2, "beta": 0.1, "epsilon": 0.1, "epsilon_high": 0.15},
        {"num_iterations": 2, "importance_sampling_level": "sequence", "epsilon": 0.999}
        | {"mask_truncated_completions": True, "epsilon_high": 20},
    ],
    ids=lambda settings: " ".join(settings) or "defaults",
)
def test_losses_gradients_and_reports_match_trl(settings):
    model, settings = prepare_to_stop(), settings | {"reward_weights": [1.0, 0.5]}
    keys = json.dumps(settings | {"rewards": ["tests.rl.recorded", "tests.rl.sometimes"]})
    run = [f"Model.grpo={keys}", f"Generation.temperature={TEMPERATURE}", IN_ORDER, *PLAIN_STEPS]
    ours = our_steps(*run, "Global.micro_batch_size=2")
    theirs, reports = trl_steps(model, settings, [rl.parity, rl.sometimes])

    for (loss, gradients), (their_loss, expected) in zip(ours, theirs, strict=True):
        found, wanted = (
            np.concatenate([x[n].ravel() for n in expected]) for x in (gradients, expected)
        )
        print(f"loss {abs(loss - their_loss):.1e}, gradient {relative_error(found, wanted):.1e}")
        assert loss == pytest.approx(their_loss, abs=1e-5)
        assert wanted.any() and relative_error(found, wanted) < 1e-5
    names = {"reward": "reward", "reward_std": "reward_std", "sometimes": "rewards/sometimes/mean"}
    names |= {"completion_length": "completions/mean_length"}
    names |= {"truncated": "completions/clipped_ratio"} | (
        {"kl": "kl"} if "beta" in settings else {}
    )
    names |= {"entropy": "entropy"} if len(settings) == 1 else {}
    every = settings.get("num_iterations", 1)  # TRL reports rewards only when it samples
    for own, its in names.items():
        found = [x.get(own) for x in records()[::every]]
        assert found == pytest.approx([x[its] for x in reports[::every]], abs=1e-5), own
    assert 0 < statistics.mean(column("truncated")) < 1
    assert settings.get("epsilon") != 0.1 or max(column("clipped")) > 0


@given(
    st.lists(
        st.lists(st.none() | st.sampled_from([0.1, 0.3, -2.0]), min_size=3, max_size=3), min_size=1
    )
)
def test_advantages_follow_their_formula(rewards):
    for group, found in zip(rewards, advantages_of(np.array(rewards, float), "group"), strict=True):
        known = [x for x in group if x is not None]
        if len(set(known)) < 2:
            assert not found.any()
            continue
        mean, std = statistics.mean(known), statistics.stdev(known)
        assert found == pytest.approx(
            [0 if x is None else (x - mean) / (std + 1e-4) for x in group]
        )


@pytest.mark.parametrize("name", ["untied gpt2", *DISTINCT])
def test_the_sampler_and_the_trainer_agree_in_every_family(name, monkeypatch):
    gaps, loss = [], Grpo.loss

    def measuring(self, batch, hidden):
        own = self.token_log_probs(batch, hidden, self.temperature)
        gaps.append((own - batch.values["sampled"]).abs().max().item())
        return loss(self, batch, hidden)

    monkeypatch.setattr(Grpo, "loss", measuring)
    peer_of(name)
    write_lines("prompts.jsonl", [row | {"prompt": f"{row['answer']} bottles"} for row in PROMPTS])
    keys = ["Model.tokenizer=bytes", "Model.lora.rank=2", "Model.grpo.beta=0.1"]
    train(*GRPO, *keys, "Generation.temperature=0.7", "Engine.max_steps=2")
    assert len(gaps) == 2
    assert max(gaps) < 1e-4
    first, second = column("kl")
    assert first < 1e-9 < second


def test_groups_with_equal_rewards_get_no_pass(monkeypatch):
    passes, loss = [], Grpo.loss

    def counting(self, batch, hidden):
        passes.append((self.progress.step, [*batch.contents], len(batch.tokens)))
        return loss(self, batch, hidden)

    monkeypatch.setattr(Grpo, "loss", counting)
    prepare_prompts()
    write_lines("prompts.jsonl", [*PROMPTS[:4], *[PROMPTS[0]] * 4])
    train(*GRPO, IN_ORDER, "Global.micro_batch_size=1")
    assert [x[1] for x in passes if x[0] == 0] == [[1], [2], [3]]
    assert [x[2] for x in passes if x[0] == 1] == [1]  # a token, for the gradient reduction's sake
    assert column("equal_rewards") == [0.25, 1]
    assert column("grad_norm")[1] == 0


@pytest.mark.parametrize(
    ("keys", "loads"),
    [
        ([], 0),
        (["Model.grpo.beta=0.1", "Model.lora.rank=2"], 0),
        (["Model.grpo.beta=0.1", "Model.lora={rank: 2, train_embeddings: true}"], 2),
        (["Model.grpo={beta: 0.1, num_iterations: 3}", "Model.hidden_dropout_prob=0.1"], 2),
    ],
)
def test_a_resume_has_the_same_bits_and_a_reference_only_where_needed(keys, loads, logged):
    prepare_prompts("gpt2")
    run = [*GRPO, *keys, "Data.Train.dataset.max_examples=7", "Engine.num_train_epochs=2"]
    last = train(*run, out="unbroken").step
    assert last == 4 * (3 if "iterations" in str(keys) else 1)
    logged.clear()
    train(*run, "Engine.max_steps=2")
    train(*run)
    assert logged.text.count("loading the frozen model") == loads
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("reward") == column("reward", "unbroken")


def test_the_reward_rises_and_the_log_tells_of_it(logged):
    prepare_prompts()
    Path("even.py").write_text(
        "def reward(completion_ids, **_):\n    return [ids[0] % 2 == 0 for ids in completion_ids]"
    )
    keys = ["Model.grpo={rewards: even.reward, num_generations: 8}", "Generation.max_dec_len=1"]
    outcome = train(*GRPO, *keys, "Engine.num_train_epochs=4", "Optimizer.lr.learning_rate=0.02")
    assert column("reward")[0] < 0.7 < 0.9 < column("reward")[-1]
    assert column("even.reward") == column("reward")
    assert "[sample] step 11, prompts.jsonl:" in logged.text
    assert "\n  reward 1: " in logged.text
    assert "loss:" not in logged.text
    assert not outcome.losses


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("Generation.temperature=0", "a group's completions would be equal"),
        ("Generation.num_beams=2", "GRPO learns from samples"),
        ("Generation.json_schema={type: object}", "json_schema would draw GRPO's samples from"),
        ("Generation.presence_penalty=1", "presence_penalty would draw GRPO's samples from"),
        ("Generation.num_return_sequences=3", "use Model.grpo.num_generations"),
        ("Model.grpo.num_generations=1", "greater than or equal to 2"),
        ("Model.grpo.reward_weights=[1, 2]", "one of reward_weights for each of 1 rewards"),
        ("Model.grpo.rewards=exact", "only exact_match or an import path"),
        ("Model.grpo.rewards=tests.rl.none", "tests.rl has no function none"),
        ("Model.grpo.loss_type=bnpo", "'dapo', 'grpo' or 'dr_grpo'"),
        ("Model.grpo.max_completion_length=9", "did you mean Generation.max_dec_len"),
        ("Model.objective=sft", "Model.grpo is for the objective grpo"),
        ("Data.Train.dataset.max_seq_len=9", r"prompts.jsonl:1: the prompt has \d+ tokens"),
    ],
)
def test_what_cannot_work_is_refused(key, message):
    prepare_prompts()
    with pytest.raises(fleetx.InputError, match=message):
        train(*GRPO, key)
