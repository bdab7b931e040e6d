"""DPO against TRL's trainer."""

import math

import pytest
import torch
import transformers

import fleetx
from tests.chats import DPO, PAIRS, PLAIN_PAIRS, prepare_chats
from tests.finetuning import evaluate, write_lines
from tests.helpers import assert_same_bits, column, tensors, train

TRL_NAMES = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}
TRL_NAMES |= {"reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected"}


def trl_reports(model, rows):
    import datasets
    import trl

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = {"per_device_train_batch_size": 4, "max_steps": 5, "logging_steps": 1, "beta": 0.3}
    settings |= {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95}
    settings |= {"weight_decay": 0.1, "max_grad_norm": 0.5, "use_cpu": True, "bf16": False}
    arguments = trl.DPOConfig("trl", report_to=[], save_strategy="no", **settings)
    tokenizer, pairs = (
        transformers.AutoTokenizer.from_pretrained("hf"),
        datasets.Dataset.from_list(rows),
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained("hf")
    trainer = InOrder(
        model, reference, args=arguments, train_dataset=pairs, processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:5]


@pytest.mark.parametrize(
    ("rows", "both_paths"),
    [(PAIRS, "kernels"), (PLAIN_PAIRS, "kernels"), (PAIRS, "references")],
    indirect=["both_paths"],
)
def test_five_steps_match_trl(rows, both_paths):
    model = prepare_chats()
    write_lines("pairs.jsonl", rows)
    train(
        *DPO, "Model.dpo.beta=0.3", "Data.Train.dataset.shuffle=false", "Global.micro_batch_size=2"
    )
    expected = trl_reports(model, rows)
    for ours, theirs in TRL_NAMES.items():
        assert column(ours) == pytest.approx([x[theirs] for x in expected], rel=1e-4, abs=1e-4), (
            ours
        )
    # At first every margin is 0, or a rounding error.
    assert column("reward_accuracy")[1:] == [x["rewards/accuracies"] for x in expected[1:]]


@pytest.mark.parametrize("lora", [[], ["Model.lora.rank=2"]], ids=["whole", "lora"])
def test_the_reference_is_scored_once_and_kept_through_resumes(lora, any_ranks, logged):
    prepare_chats("gpt2")  # whose dropout is on unless DPO turns it off
    run = [*DPO, *lora, "Data.Train.dataset.split=[8, 2, 0]", "Engine.num_train_epochs=2"]
    train(*run, out="unbroken")
    logged.clear()
    train(*run, "Engine.max_steps=3")
    train(*run)
    assert logged.text.count("pairs with the reference model") == 2  # train and eval
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert column("reward_accuracy", split="eval")[-1] == 1


def test_eval_and_a_new_validation_set_find_the_reference_again():
    prepare_chats()
    held_out = "Data.Eval.dataset.input_dir=held_out.jsonl"
    write_lines("held_out.jsonl", PLAIN_PAIRS[:5])
    train(*DPO, held_out, "Engine.max_steps=3", out="unbroken")
    train(*DPO, "Engine.max_steps=2")
    train(*DPO, held_out, "Engine.max_steps=3")
    assert_same_bits(tensors(), tensors("unbroken"))
    results = evaluate(*DPO, held_out)
    assert results["examples"] == 5
    for name in ("loss", "reward_margin"):
        last = column(name, split="eval")[-1]
        assert last == column(name, "unbroken", "eval")[-1]
        assert results[name] == pytest.approx(last, abs=1e-5)


def test_beta_needs_preferences():
    with pytest.raises(fleetx.InputError, match=r"Model\.dpo is for the objective dpo"):
        train("Model.dpo.beta=0.2")
