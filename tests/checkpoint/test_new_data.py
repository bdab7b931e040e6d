"""`Engine.save_load.new_data`."""

from pathlib import Path

import pytest

from fleetx import InputError
from fleetx.data.pretraining.windows import TokenWindows
from tests.finetuning import write_lines
from tests.helpers import TEXT, assert_same_bits, column, saved_steps, tensors, train

NEW = "Engine.save_load.new_data=true"
COSINE = "Optimizer.lr={name: CosineAnnealingWithWarmupDecay, max_lr: 0.01, decay_steps: 6}"
IN_ORDER = "Data.Train.dataset.shuffle=false"
NO_DROPOUT = "Model={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"


def test_it_equals_one_run_on_the_first_data_and_then_the_second(any_ranks):
    run, rest = [COSINE, IN_ORDER, NO_DROPOUT, "Engine.save_load.keep_last=1"], TEXT[3 * 4 * 16 :]
    Path("rest.txt").write_text(rest)
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=3")
    run += ["Data.Train.dataset.input_dir=rest.txt"]
    with pytest.raises(InputError, match=r"(?s)training data, content: was.*new_data=true"):
        train(*run)
    train(*run, NEW, "Engine.max_steps=4")
    train(*run, NEW, "Engine.max_steps=5")  # the data is no longer new
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))
    assert (column("lr"), saved_steps()) == (column("lr", "unbroken"), [6])


def test_it_changes_nothing_but_the_data():
    train("Engine.max_steps=1")
    with pytest.raises(InputError, match=r"Global\.seed: was 7") as refusal:
        train(NEW, IN_ORDER, "Global.seed=8")
    assert "shuffle" not in str(refusal.value)


def test_the_new_data_gets_the_epochs_that_are_left():
    def run(rows, *keys):
        write_lines("a.jsonl", [{"prompt": f"{n}", "response": "a"} for n in range(rows)])
        data = "Data.Train.dataset={name: InstructionDataset, input_dir: a.jsonl, pack: false}"
        train(data, "Engine={run_mode: epoch, num_train_epochs: 2, max_steps: -1}", NEW, *keys)

    run(8, "Engine.max_steps=3")
    run(16)
    run(12, "Engine.num_train_epochs=3")
    assert column("epoch") == pytest.approx([0.5, 1, 1.5, 1.75, 2, 7 / 3, 8 / 3, 3])


def test_a_changed_mix_repeats_no_sample_of_the_sources_that_stay(monkeypatch):
    for first, name in enumerate("abc"):
        Path(f"{name}.txt").write_text("".join(f"{name}{first + n:014} " for n in range(24)))
    seen, batch = [], TokenWindows.batch

    def watched(self, positions):
        seen.extend(map(bytes, (found := batch(self, positions)).tokens.tolist()))
        return found

    monkeypatch.setattr(TokenWindows, "batch", watched)
    mixes = ["[a.txt, b.txt]", "[c.txt, {path: b.txt, weight: 3}]", "[b.txt, a.txt, c.txt]"]
    for number, mix in enumerate(mixes, 1):
        train(f"Data.Train.dataset.input_dir={mix}", f"Engine.max_steps={3 * number}", NEW)
    assert len(set(seen)) == len(seen) == 36
    assert [sum(x[0] == name for x in seen) for name in b"abc"] == [10, 19, 7]
