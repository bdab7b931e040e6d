"""`compare`, and the figures that it will not pass off as alike."""

import re
from pathlib import Path

import matplotlib.image
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import fleetx
from fleetx.cli import main
from fleetx.engine.reporting import comparison
from fleetx.engine.reporting.curves import draw_curves
from tests.helpers import TEXT, column, train

WORSENS = ["Data.Eval.dataset.input_dir=other.txt", "Engine.eval_freq=2", "Engine.max_steps=12"]
SHORT = ["Engine={max_steps: 1, eval_iters: 1}", "Data.Eval.dataset.input_dir=other.txt"]
WHOLE, PAIRS = "Engine.eval_iters=-1", "Model.tokenizer=pairs"
SPLIT = "Data={Train: {dataset: {split: [8, 2, 0]}}, Eval: {dataset: {input_dir: text.txt}}}"
PER_TOKEN = dict.fromkeys(["train loss", "eval loss", "median tokens/s"], "the tokenizers differ")


class Scaled(fleetx.Objective):
    rows = "text"

    def loss(self, batch, hidden):
        log_probs = self.token_log_probs(batch, hidden)
        by = float(self.config.model.options["by"])
        return self.mean_of(-by * log_probs, accuracy=log_probs > -5)


@pytest.fixture(autouse=True)
def other_text():
    Path("other.txt").write_text("ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 8)


@pytest.fixture
def compare(capsys, monkeypatch):
    monkeypatch.setattr(comparison, "_draw", lambda *_: b"")

    def run(*runs):
        assert main(["compare", *runs]) == 0
        return capsys.readouterr().out

    return run


def write_tokenizer(folder):
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    keys = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": alphabet}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=270, **keys))
    Path(folder).mkdir()
    tokenizer.save(f"{folder}/tokenizer.json")


def test_it_shows_results_differences_and_both_curves(capsys):
    train(*WORSENS)
    train(*WORSENS, "Optimizer.lr.learning_rate=0.01", out="_fast $x^$")
    Path("compare.png").write_bytes(b"the user's")
    assert main(["compare", "out", "_fast $x^$"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = {x.split("  ")[0]: x.split()[-2:] for x in lines if x}
    losses = [column("loss", run, "eval") for run in ("out", "_fast $x^$")]
    assert rows["eval loss"] == [f"{x[-1]:.4f}" for x in losses]
    assert rows["best loss"] == [f"{min(x):.4f}" for x in losses]
    assert [x for x in rows if x[:1].isupper()] == ["Optimizer.lr.learning_rate"]
    assert (lines[-1], Path("compare.png").read_bytes()) == ("curves: compare.1.png", b"the user's")
    red, _, blue = matplotlib.image.imread("compare.1.png")[60:, :, :3].T
    assert (red - blue > 0.8).any() and (blue - red > 0.5).any()
    assert main(["compare", "out", "."]) == 2


@pytest.mark.parametrize(
    ("both", "second", "unlike"),
    [
        ([], [PAIRS], PER_TOKEN | {"eval bits_per_byte": "eval_iters=-1"}),
        ([WHOLE], [PAIRS], PER_TOKEN),
        ([WHOLE, SPLIT], [PAIRS], PER_TOKEN | {"eval bits_per_byte": "nothing shows"}),
        ([], ["Global.seed=5"], {"eval loss": "parts", "eval bits_per_byte": "parts"}),
        ([], ["Global.global_batch_size=8"], {"eval loss": "parts", "eval bits_per_byte": "parts"}),
        (["Engine.eval_iters=99"], ["Global={seed: 5, global_batch_size: 8}"], {}),
        ([WHOLE], ["Data.Eval.dataset.input_dir=copy.txt"], {}),
        (
            [WHOLE],
            ["Data.Eval.dataset.input_dir=third.txt"],
            {"eval loss": "data differs", "eval bits_per_byte": "data differs"},
        ),
        ([], ["Data.Train.dataset.input_dir=third.txt"], {"train loss": "data differs"}),
    ],
)
def test_unlike_figures_are_marked_with_the_reason(both, second, unlike, compare):
    write_tokenizer("pairs")
    Path("copy.txt").write_text(Path("other.txt").read_text())
    Path("third.txt").write_text("abcdefghij" * 20)
    train(*SHORT, *both, out="a")
    train(*SHORT, *both, *second, out="b")
    rows = [re.split("  +", line) for line in compare("a", "b").splitlines()]
    marks = {row[0]: row[3] for row in rows if len(row) > 3}
    assert marks.get("best loss") == marks.get("eval loss")
    assert {name for name in marks if not name.startswith("best")} == set(unlike)
    assert all(words in marks[name] for name, words in unlike.items())


def test_names_stay_text_in_the_tables(compare, logged):
    name = "a[red]a[/x] :smile: \x1b[2J" + "long" * 50
    train(*SHORT, out=name)
    for text in (compare(name), logged.text[logged.text.index("seed") :].partition("---")[0]):
        assert name.replace("\x1b", "\ufffd") in text and "\x1b" not in text


def test_users_objectives_and_their_options_are_different_losses(compare):
    train(*SHORT, out="ours")
    train(*SHORT, "Model.objective=pretrain", out="named")
    train(*SHORT, own := f"Model.objective={__name__}.Scaled", "Model.options.by=1", out="own")
    train(*SHORT, own, "Model.options.by=2", out="doubled")
    assert "not comparable" not in compare("ours", "named")
    for runs in ("ours", "own"), ("own", "doubled"):
        assert re.search("eval loss .* the objectives differ", compare(*runs))


def test_the_tasks_metric_comes_first_with_the_best_step_and_the_new_data(compare):
    train("Engine.max_steps=1", out="base")
    run = ["Model.pretrained=base", f"Model.objective={__name__}.Scaled", "Model.options.by=1"]
    train(*run, *WORSENS, "Engine.max_steps=3")
    new = ["Engine.save_load.new_data=true", "Data.Train.dataset.shuffle=false"]
    best = min(train(*run, *WORSENS, *new, "Engine.max_steps=6").validations.keys() - {0})
    titles = [line.split("  ")[0] for line in compare("out").splitlines()]
    assert titles[3:7] == ["initial accuracy", "initial loss", "best accuracy", "best loss"]

    first, second, *small = draw_curves(comparison._Run(Path("out"))).axes
    assert {x.get_xlim() for x in small} == {first.get_xlim()}
    assert [x.get_title("left") for x in (first, second)] == ["accuracy", "loss"]
    steps = {line.get_label(): list(line.get_xdata()) for line in second.lines}
    losses = dict(zip(steps["eval"], column("loss", split="eval"), strict=True))
    assert (list(losses), best) == ([0, 2, 3, 4, 6], min(losses.keys() - {0}, key=losses.get))
    assert (steps[f"best: step {best}"], steps["new data"]) == ([best], [3, 3])
