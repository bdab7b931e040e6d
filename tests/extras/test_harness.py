"""Our model for lm-evaluation-harness against its own model for transformers."""

import pytest

from tests.peers import random_gpt2

lm_eval = pytest.importorskip("lm_eval", reason='needs pip install ".[lm-eval]"')


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from lm_eval.api.registry import get_model

    import fleetx.harness

    folder = tmp_path_factory.mktemp("harness")
    model = random_gpt2(folder / "bare")
    model.transformer.wte.weight[128:] *= 0.01  # so that it writes whole characters
    model.save_pretrained(folder / "bare")
    fleetx.convert(folder / "bare", folder / "hf", "hf", tokenizer="bytes")
    arguments = f"pretrained={folder / 'hf'}", {"batch_size": 2, "device": "cpu"}
    return [get_model(name).create_from_arg_string(*arguments) for name in ("fleetx", "hf")]


def ask(model, kind, arguments):
    from lm_eval.api.instance import Instance

    return getattr(model, kind)([Instance(kind, {}, given, 0) for given in arguments])


def test_log_likelihoods_agree(models):
    (likeliest,) = ask(models[1], "generate_until", [("To be", {"until": [], "max_gen_toks": 3})])
    pairs = [("To be", likeliest), ("", "abc"), ("To be, ", "or not"), ("long " * 20, "end")]
    ours, theirs = (ask(model, "loglikelihood", pairs) for model in models)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [hit for _, hit in ours] == [hit for _, hit in theirs] == [True, False, False, False]


def test_rolling_log_likelihoods_agree(models):
    texts = [("short",), ("a text of more than two windows, " * 3,), ("x" * 32,)]
    ours, theirs = (ask(model, "loglikelihood_rolling", texts) for model in models)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_generations_agree(models):
    (free,) = ask(models[1], "generate_until", [("a", {"until": [], "max_gen_toks": 12})])
    stops = [["\n\n"], [free[5:7], "never"], ["\n\n"]]
    requests = [
        (context, {"until": until, "max_gen_toks": 12})
        for context, until in zip(["a", "a", "long " * 20], stops, strict=True)
    ]
    ours, theirs = (ask(model, "generate_until", requests) for model in models)
    assert ours == theirs
    assert len(ours[1]) <= 5 < len(ours[0])
