"""Blends of finetuning sets, and the scores of each source."""

import json
from collections import Counter
from pathlib import Path

import pytest

import fleetx
from fleetx import InputError
from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning.packing import PackedSamples
from fleetx.engine.reporting.comparison import compare
from fleetx.engine.reporting.curves import History, draw_curves
from fleetx.engine.reporting.reporter import _short_line
from fleetx.engine.resume import RunState
from tests.finetuning import NO_DROPOUT, write_lines
from tests.helpers import (
    assert_same_bits,
    column,
    records,
    rewrite_manifest,
    small_config,
    tensors,
    train,
)

NEW = "Engine.save_load.new_data=true"
STILL = ["Optimizer.lr.learning_rate=1e-30", "Engine.max_steps=1"]
SIZES = {"a": 12, "b": 40, "c": 20}
KINDS = {
    "corpus": ["Data.Train.dataset.split=[3,1,0]", "Engine.eval_iters=1"],
    "chats": ["Data.Train.dataset={name: InstructionDataset, hold_out: 0.25}"],
    "pairs": ["Data.Train.dataset={name: PreferenceDataset, split: [3, 1, 0]}"],
    "labelled": ["Data.Train.dataset={name: TableDataset, hold_out: 0.25}"],
    "prompts": [
        "Data.Train.dataset={name: PromptDataset, hold_out: 0.25}",
        "Model.grpo={rewards: [fleetx.models.small_copy.synthetic_reward], num_generations: 2}",
        "Generation.max_dec_len=2",
    ],
}
ROWS = "Data.Train.dataset={name: InstructionDataset, pack: false}"


class Chosen(fleetx.Objective):
    rows = "preferences"

    def loss(self, batch, hidden):
        return self.mean_of(-self.log_probs(batch, hidden)[0])


def row(kind, name, n):
    prompt = f"{name}{n}="
    return {
        "corpus": {"text": f"{prompt} {name * (n % 7)} " * 4},
        "chats": {"prompt": prompt, "response": name * (n % 3 + 1)},
        "pairs": {"prompt": prompt, "chosen": name, "rejected": f"{n}"},
        "labelled": {"text": prompt, "label": "xy"[n % 2]},
        "prompts": {"prompt": prompt, name: n},
    }[kind]


def write_sources(kind="chats"):
    for name, size in SIZES.items():
        write_lines(f"{name}.jsonl", [row(kind, name, n) for n in range(size)])


def mix(split="Train", **weights):
    sources = [
        {"path": f"{name}.jsonl"} | ({"weight": x} if x else {}) for name, x in weights.items()
    ]
    return f"Data.{split}.dataset.input_dir={json.dumps(sources)}"


@pytest.fixture
def seen(monkeypatch):
    """The examples that are trained on, as texts."""
    texts, batch = [], PackedSamples.batch

    def watched(self, positions):
        found = batch(self, positions)
        texts.extend(bytes(x.tokens.tolist()) for own in found.contents.values() for x in own)
        return found

    monkeypatch.setattr(PackedSamples, "batch", watched)
    return texts


def train_rows(*keys, **options):
    return train(ROWS, "Engine.share_prefixes=false", *keys, **options)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((3, 1), [39, 13]), ((1, 1), [26, 26]), ((None, 3), [13, 39]), ((None, None), [12, 40])],
)
def test_rows_are_drawn_by_weight_and_without_weights_once_each(seen, weights, expected):
    write_sources()
    train_rows(mix(a=weights[0], b=weights[1]), "Engine.max_steps=13")
    for name, count in zip(b"ab", expected, strict=True):
        uses = Counter(text for text in seen if text[0] == name)
        assert (uses.total(), len(uses)) == (count, min(count, SIZES[chr(name)]))
        assert max(uses.values()) - min(uses.values()) <= 1
    fleetx.train("out/config.yaml")  # which means the same run


def test_a_terminal_shows_the_loss_of_every_source():
    names = ["code", "prose", "mathematics", "encyclopedia", "books"]
    scores = {f"{key}/{name}": 2.125 for name in names for key in ("loss", "bits_per_byte")}
    record = {"split": "eval", "step": 10, "loss": 2.0, "bits_per_byte": 0.5} | scores
    each = ", ".join(f"loss/{name} 2.125" for name in names)
    assert _short_line("[eval]", record) == f"[eval], loss 2.0000, bits_per_byte 0.5, {each}"


def test_a_list_of_weights_and_paths_is_told_the_form():
    write_sources("corpus")
    with pytest.raises(InputError, match=r"0.7 does not exist; .* \{path: PATH, weight: 0.7\}"):
        train("Data.Train.dataset.input_dir=[0.7, a.jsonl, 0.3, b.jsonl]")


def test_a_changed_mix_repeats_no_row_of_the_sources_that_stay(seen):
    write_sources()
    mixes = [mix(b=None), mix(a=1, b=1), mix(c=1, b=3), mix(b=None)]
    for number, sources in enumerate(mixes, 1):
        train_rows(sources, f"Engine.max_steps={3 * number}", NEW)
    assert len(set(seen)) == len(seen) == 48


@pytest.mark.parametrize("kind", ["chats", "pairs", "prompts"])
def test_a_blend_resumes_with_the_same_bits_and_only_with_its_weights(kind):
    write_sources(kind)
    run = [*KINDS[kind], mix(a=2, b=1), "Engine.max_steps=4"]
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=2")
    with pytest.raises(InputError, match="training data, weights: was"):
        train(*run, mix(a=1, b=2))
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))


def test_each_pair_of_a_blend_gets_its_own_reference():
    write_sources("pairs")
    train(*KINDS["pairs"], mix(a=5, b=1), NO_DROPOUT, *STILL, "Engine.max_steps=8")
    margins = column("reward_chosen") + column("reward_chosen", split="eval")
    assert margins == pytest.approx([0] * 9, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sources_score_is_the_one_it_gets_alone(kind):
    write_sources(kind)
    name = {"prompts": "reward", "labelled": "accuracy"}.get(kind, "loss")
    run = [*KINDS[kind], *STILL]
    if kind == "pairs":  # DPO's loss is ln 2 until the weights move
        run += ["Model.objective=tests.data.test_blends.Chosen"]
    for out, weights in ("one", {"b": None}), ("two", {"a": 1, "b": 3}), ("three", SIZES):
        train(*run, mix(**weights), out=out)
    one, two, three = (records(out, "eval")[-1] for out in ("one", "two", "three"))
    a, b = two[f"{name}/a"], two[f"{name}/b"]
    assert [a, b, b] == pytest.approx([three[f"{name}/a"], three[f"{name}/b"], one[name]])
    assert a != pytest.approx(b) and not any("/" in key for key in one)
    if name == "loss":
        assert two["loss"] == pytest.approx((a + 3 * b) / 4)


def test_a_list_of_validation_files_counts_each_row_once():
    write_sources()
    Path("both.jsonl").write_text(Path("a.jsonl").read_text() + Path("b.jsonl").read_text())
    run = ["Data.Train.dataset={name: InstructionDataset, input_dir: c.jsonl}", *STILL]
    train(*run, "Data.Eval.dataset.input_dir=both.jsonl", out="joined")
    train(*run, "Data.Eval.dataset.input_dir={path: a.jsonl, name: first}", out="one")
    train(*run, mix("Eval", a=None, b=None))
    joined, one, listed = (records(out, "eval")[-1] for out in ("joined", "one", "out"))
    assert [listed["loss"], listed["loss/a"]] == pytest.approx([joined["loss"], one["loss/first"]])


def test_a_source_validates_on_its_own_files_beside_one_that_holds_rows_out(logged):
    write_sources()
    Path("own").mkdir()
    Path("a.jsonl").rename("own/train.jsonl")
    Path("c.jsonl").rename("own/validation.jsonl")
    write_lines("few.jsonl", [row("chats", "d", n) for n in range(3)])
    sources = "Data.Train.dataset.input_dir=[{path: own, weight: 2}, b.jsonl, few.jsonl]"
    train(*KINDS["chats"], sources, *STILL)
    assert "few.jsonl has under 10 rows" in logged.text and "also training" not in logged.text
    scores = fleetx.evaluate("out")
    assert scores["examples"] == 20 + 10
    assert [key for key in scores if "/" in key] == ["loss/own", "loss/b"]
    assert scores["loss/b"] == pytest.approx(column("loss/b", split="eval")[-1])


def test_a_blend_does_not_score_what_another_division_trains_on():
    write_sources()
    run = [ROWS, "Data.Train.dataset.split=[3,1,0]", mix(a=1, b=2)]
    with pytest.raises(InputError, match="would score the training file"):
        train(*run, mix("Eval", a=None, b=None))


def test_sources_stay_comparable_when_the_mix_changes():
    write_sources("corpus")
    train(*KINDS["corpus"], *STILL, mix(a=1, b=3), out="first")
    train(*KINDS["corpus"], *STILL, mix(a=1, b=3))
    train(*KINDS["corpus"], *STILL, mix(c=1, b=1), NEW, "Engine.max_steps=2")
    before, after = column("loss/b", split="eval")
    assert before == pytest.approx(after)
    table = compare([Path("first"), Path("out")], Path("both.png")).splitlines()
    verdicts = {x.split()[1]: "not comparable" in x for x in table if x.startswith("eval loss")}
    assert verdicts == {"loss": True, "loss/a": False, "loss/b": False, "loss/c": False}
    plots = draw_curves(History(records(split="eval"), RunState())).axes
    (plot,) = (x for x in plots if x.get_title("left") == "loss of each source")
    assert [line.get_label() for line in plot.lines] == ["a", "b", "c"]


def as_released(body):
    for source in body["config"]["Data"]["Train"]["dataset"]["input_dir"]:
        source.setdefault("weight", 1.0)
    del body["state"]["best"]["data"]["sources"]


def test_a_released_run_on_joined_files_goes_on_as_it_began(logged):
    write_sources()
    run = [*KINDS["chats"], mix(a=None, b=None)]
    train(*run, "Engine.max_steps=3", out="unbroken")
    train(*run, "Engine.max_steps=1")
    rewrite_manifest(Path("out/checkpoints/step_00000001"), change=as_released)
    assert fleetx.evaluate("out")["loss"] == pytest.approx(column("loss", split="eval")[-1])
    train(*run, mix(a=1, b=1), "Engine.max_steps=2")  # as its config.yaml had it
    train(*run, "Engine.max_steps=3")
    assert_same_bits(tensors(), tensors("unbroken"))
    assert "input_dir: was" not in logged.text


def test_a_released_blend_keeps_the_validation_that_chose_its_best_step():
    write_sources("corpus")
    run = [*KINDS["corpus"], mix(a=1, b=3)]
    train(*run, "Engine.max_steps=1")
    rewrite_manifest(Path("out/checkpoints/step_00000001"), change=as_released)
    train(*run, "Engine.max_steps=2")
    assert "loss/a" not in records(split="eval")[-1]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["~/data/web/", "books.jsonl.zst"], ["web", "books"]),
        (["x/web/val.txt", "x/code/val.txt", "val2"], ["web/val", "code/val", "val2"]),
        (["web/*.parquet", "org/fineweb-1.5", "."], ["web", "fineweb-1.5", "data"]),
        (["a.txt", "a.bin"], ["a_1", "a_2"]),
        (["a.txt", {"path": "b", "name": "a"}], ["a_1", "a"]),
    ],
)
def test_the_names_of_sources(paths, names):
    assert DatasetConfig(input_dir=paths).source_names == names


def test_two_sources_cannot_have_one_name():
    with pytest.raises(InputError, match="only one source with the name 'x'"):
        small_config("Data.Train.dataset.input_dir=[{path: a, name: x}, {path: b, name: x}]")
