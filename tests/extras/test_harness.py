"""Our model for lm-evaluation-harness against its own model for transformers."""

import json
from pathlib import Path

import pytest

from fleetx import InputError
from tests import tokenizer_kinds
from tests.chats import CHATML, assistant, prepare_chats, user
from tests.mock_hub import serving_hub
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
    long = [("long " * 20, {"until": [], "max_gen_toks": 24})]
    assert ask(models[0], "generate_until", long) == ask(models[1], "generate_until", long)


def test_an_answer_begins_after_the_reasoning(models):
    requests = [("a", {"until": ["never"], "max_gen_toks": 12})]
    (free,) = ask(models[1], "generate_until", requests)
    arguments = {"pretrained": models[1].pretrained, "think_end_token": free[0], "device": "cpu"}
    ours, theirs = (ask(type(x)(**arguments), "generate_until", requests) for x in models)
    assert ours == theirs != [free]


def both_models(arguments):
    from lm_eval.api.registry import get_model

    import fleetx.harness  # noqa: F401

    options = {"batch_size": 2, "device": "cpu"}
    return [get_model(x).create_from_arg_string(arguments, options) for x in ("fleetx", "hf")]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (tokenizer_kinds.sentencepiece_like, "trust_remote_code=True,dtype=float32,revision=main"),
        (tokenizer_kinds.sentencepiece_like, "add_bos_token=False,prefix_token_id=7,max_length=8"),
        (tokenizer_kinds.byte_level, "add_bos_token=True,parallelize=False"),
    ],
)
def test_the_peers_arguments_give_its_scores_and_texts(make, arguments):
    (backend := make()).add_special_tokens(["<s>", "</s>", "<unk>"])
    tokenizer_kinds.ascii_model_with(backend)
    both = both_models(f"pretrained=./hf,{arguments}")
    pairs = [("the cat", " sat"), ("", "the mat"), ("<s>the", " cat")]
    # Asked together, the peer would score the last pair with logits that it made for the second.
    theirs = [ask(both[1], "loglikelihood", [pair])[0][0] for pair in pairs]
    assert [x for x, _ in ask(both[0], "loglikelihood", pairs)] == pytest.approx(theirs, abs=1e-3)
    ours, theirs = (ask(x, "loglikelihood_rolling", [("the cat sat on it " * 9,)]) for x in both)
    assert ours == pytest.approx(theirs, rel=1e-5)
    requests = [("the cat", {"until": [], "max_gen_toks": 5})]
    assert ask(both[0], "generate_until", requests) == ask(both[1], "generate_until", requests)


def test_a_rolling_window_takes_all_positions():
    tokenizer_kinds.model_with(tokenizer_kinds.byte_level(), max_position_embeddings=2200)
    texts = [("".join(map(str, range(830))),)]
    ours, theirs = (ask(x, "loglikelihood_rolling", texts) for x in both_models("pretrained=./hf"))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_models_own_repetition_penalty_counts():
    tokenizer_kinds.ascii_model_with(tokenizer_kinds.sentencepiece_like())
    requests = [("the cat", {"until": [], "max_gen_toks": 12})]
    plain = ask(both_models("pretrained=./hf")[1], "generate_until", requests)
    Path("hf/generation_config.json").write_text(json.dumps({"repetition_penalty": 0.2}))
    ours, theirs = (ask(x, "generate_until", requests) for x in both_models("pretrained=./hf"))
    assert ours == theirs != plain


def test_a_revision_and_a_dtype_are_followed(models):
    pairs, build = [("the", " cat")], type(models[0])
    tokenizer_kinds.model_with(tokenizer_kinds.byte_level())
    ((exact, _),) = ask(build("hf"), "loglikelihood", pairs)
    ((rounded, _),) = ask(build("hf", dtype="bfloat16"), "loglikelihood", pairs)
    assert exact != rounded == pytest.approx(exact, rel=0.02)
    with serving_hub() as hub:
        hub.publish("hf", "v2")
        assert ask(build("org/open", revision="v2"), "loglikelihood", pairs)[0][0] == exact


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "mps"}, "--device is mps"),
        ({"dtype": "int4"}, "dtype is int4"),
        ({"load_in_4bit": True}, "does not take load_in_4bit"),
    ],
)
def test_other_arguments_are_refused(models, arguments, message):
    with pytest.raises(InputError, match=message):
        type(models[0])("hf", **arguments)


def test_odd_pairs_get_their_own_scores(models):
    tokenizer_kinds.model_with(tokenizer_kinds.byte_level())
    model = type(models[0])("./hf")
    assert len(model.tok_encode("the")) <= len(model.tok_encode("th"))
    pairs = [(" ", "abc"), ("th", "e"), ("", " abc")]
    spaced, merged, plain = (score for score, _ in ask(model, "loglikelihood", pairs))
    assert spaced == pytest.approx(plain)
    ((expected, _),) = model._score([(model.tok_encode("th"), model.tok_encode("e"))])
    assert merged == pytest.approx(expected, abs=1e-5)
    assert merged < 0


def test_generation_arguments_are_followed_or_refused(models):
    def text(model, **given):
        return ask(model, "generate_until", [("a", {"until": [], **given})])[0]

    ours, theirs = models
    assert text(ours, max_tokens=4, max_gen_toks=None, num_beams=1) == text(theirs, max_gen_toks=4)
    hot = {"temperature": 2.0, "max_gen_toks": 6}
    assert text(ours, top_k=-1, **hot) == text(ours, top_k=0, **hot) != text(ours, top_k=1, **hot)
    assert text(ours, min_p=1.0, **hot) == text(ours, top_k=1, **hot)
    for given in ({"num_beams": 3}, {"typical_p": 0.1}, {"top_p": 7}):
        with pytest.raises(InputError, match=f"generation argument {min(given)}"):
            text(ours, **given)


def test_answers_go_into_the_request_cache_as_they_come(models, monkeypatch):
    ours, cached = models[0], {}
    monkeypatch.setattr(ours.cache_hook, "add_partial", lambda kind, _, x: cached.update({kind: x}))
    requests = {"loglikelihood": ("a", "b"), "loglikelihood_rolling": ("ab",)}
    requests["generate_until"] = "a", {"max_gen_toks": 2}
    assert {kind: ask(ours, kind, [given])[0] for kind, given in requests.items()} == cached


def test_chat_templates_give_the_same_prompts_scores_and_texts():
    prepare_chats()
    both = both_models("pretrained=hf")
    for chat, is_new_turn in (([user("the"), assistant("cat")], False), ([user("green")], True)):
        ours, theirs = (model.apply_chat_template(chat, is_new_turn) for model in both)
        assert ours == theirs
    scores = (ask(model, "loglikelihood", [(ours, "bottles")])[0][0] for model in both)
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)
    texts = (
        ask(model, "generate_until", [(ours, {"until": [], "max_gen_toks": 6})]) for model in both
    )
    assert next(texts) == next(texts)
    assert both[0].chat_template(True) == CHATML
    assert both[0].tokenizer_name
