"""Schemas, grammars, penalties and biases on real passes, and searches that must pause."""

import gc
import json
import weakref
from collections import Counter
from functools import partial
from itertools import islice
from unittest.mock import Mock

import jsonschema
import llguidance
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer, LibraryTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.inference import search
from fleetx.inference.batching import Batcher
from fleetx.inference.completions import Completer, EncodedPrompt
from fleetx.inference.draws import Draw, reference_draws, within_min_p
from fleetx.inference.grammar import Grammar
from tests import tokenizer_kinds
from tests.chats import CHATML, assistant, user
from tests.helpers import train, trained_config
from tests.inference.test_server_failures import served
from tests.peers import END, random_model, their_logits

SCHEMA = {
    "type": "object",
    "properties": {
        "the cat": {"type": "string", "maxLength": 4},
        "sat": {"enum": ["on the mat", "天气", "<s></s><|endoftext|>"]},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["the cat", "sat", "n"],
    "additionalProperties": False,
}


def load(*keys, **options):
    return fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *keys), **options)


@pytest.fixture
def peer():
    """With rows for ids that the tokenizer lacks."""
    return random_model(vocab_size=288, max_position_embeddings=512)


def assert_valid(completions):
    assert completions
    for completion in completions:
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), SCHEMA)


@pytest.mark.usefixtures("kernels", "peer")
def test_each_strategy_follows_the_schema_and_cuts_after_the_mask():
    model, keys = load(json_schema=SCHEMA, seed=0), {"num_return_sequences": 3}
    greedy = model.generate("a", temperature=0)
    assert_valid([*greedy, *model.generate("a", num_beams=3, **keys)])
    assert_valid(sampled := model.generate(["a", "b"], temperature=1.5, **keys))
    assert len({x.text for x in sampled}) == 6
    for cut in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert model.generate("a", **cut)[0].token_ids == greedy[0].token_ids


@pytest.mark.usefixtures("both_paths")
def test_a_constrained_token_is_the_likeliest_of_those_that_fit(peer):
    words = [b'"cat"', b'"cow"', b'"crow"', b'"dog"', b'"duck"']
    schema, expected = {"enum": [json.loads(word) for word in words]}, b""
    while expected not in words:
        fitting = sorted({x[len(expected)] for x in words if x.startswith(expected)})
        logits = their_logits(peer, [*b"a", *expected])[-1]
        expected += bytes([fitting[logits[fitting].argmax()]])
    (found,) = load().generate("a", json_schema=schema, temperature=0)
    assert found.token_ids == [*expected, END]


@pytest.mark.usefixtures("peer")
def test_an_answer_that_is_cut_off_says_so(logged):
    model = load(json_schema=SCHEMA, seed=0)
    for keys in ({"stop": ["sat"]}, {"stop": ["}"]}, {"max_dec_len": 5}):
        assert model.generate("a", **keys)[0].finish_reason == "length"
    assert logged.text.count("broke off before the JSON was complete") == 3
    assert_valid(model.generate("a", stop=["never there"]))
    with pytest.raises(InputError, match="min_dec_len cannot hold with a json_schema"):
        model.generate("a", min_dec_len=3)
    with pytest.raises(InputError, match="cannot be enforced"):
        load(json_schema={"uniqueItems": True, "type": "array"})
    with pytest.raises(InputError, match="finds only 1 sequence"):
        model.generate("a", json_schema={"const": 1}, num_beams=2, num_return_sequences=2)


@pytest.mark.usefixtures("peer")
def test_an_exported_model_follows_the_schema():
    keys = {"json_schema": SCHEMA, "num_return_sequences": 2}
    config = trained_config("hf", "Model.tokenizer=bytes", f"Generation={json.dumps(keys)}")
    fleetx.export(config)
    assert_valid(found := fleetx.infer(config, ["a"]))
    assert [x.text for x in found] == [x.text for x in fleetx.generate(config, ["a"])]


class Noise:
    """A decoder whose logits are all equal."""

    border = None

    def __init__(self, size):
        self.size = size

    def start(self, rows, *_, **__):
        self.rows = np.zeros((len(rows), self.size), np.float32)

    advance = start

    def logits(self):
        return self.rows

    def draw(self, draws):
        return reference_draws(self.rows, draws, self.size)


def noisy_answers(tokenizer, prompt, grammar=None, **keys):
    keys = f"Generation={json.dumps(keys | {'num_return_sequences': 8})}"
    config, template = fleetx.load_config("gpt_base", [keys]).generation, ChatTemplate(tokenizer)
    encoded = [EncodedPrompt.of(prompt, template, "the prompt")]
    completer = Completer(encoded, [0], template, 999, config, grammar)
    return list(completer.complete(Noise(tokenizer.vocab_size), range(1)))


@pytest.mark.parametrize(
    "save",
    [
        lambda: tokenizer_kinds.save(tokenizer_kinds.byte_level()),
        lambda: tokenizer_kinds.save(tokenizer_kinds.sentencepiece_like()),
        lambda: tokenizer_kinds.save(tokenizer_kinds.spacing_only_the_start()),
        lambda: tokenizer_kinds.save_pieces({}),
        lambda: tokenizer_kinds.save_pieces({"model_type": "unigram"}),
        tokenizer_kinds.save_ernie,
    ],
    ids=["bytes", "llama2", "mistral", "pieces", "unigram", "ernie"],
)
def test_each_kind_of_tokenizer_follows_the_schema(save):
    save()
    for prompt in ("the", "", [user("the")]):
        assert_valid(noisy_answers(load_tokenizer("hf"), prompt, json_schema=SCHEMA))


def test_tokenizers_that_cannot_spell_json_are_refused():
    tokenizer_kinds.save_pieces({"byte_fallback": False})
    with pytest.raises(InputError, match=r"cannot follow a schema .* has no token for"):
        Grammar.of_schema(SCHEMA, load_tokenizer("hf"))
    words = {x: n for n, x in enumerate([*map(chr, range(32, 127)), "[END]"])}
    spaced = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[END]"))
    with pytest.raises(InputError, match="does not decode tokens by joining them"):
        Grammar.of_schema(SCHEMA, LibraryTokenizer("spaced", spaced, {"eos_token": "[END]"}))


def test_a_grammar_names_special_tokens_and_any_end_token_follows_it():
    (backend := tokenizer_kinds.byte_level()).add_special_tokens(["<|im_end|>", "<call>"])
    tokenizer_kinds.save(backend, chat_template=CHATML)
    tokenizer = load_tokenizer("hf")
    special = tokenizer.special_tokens()
    grammar = Grammar(f'start: "the" <[{special["<call>"]}]> " cat" /[0-9]/', tokenizer)
    found = noisy_answers(tokenizer, [user("a")], grammar)
    assert {x.text[:-1] for x in found} == {"the<call> cat"}
    assert all(special["<call>"] in x.token_ids for x in found)
    assert {x.token_ids[-1] for x in found} == {special["<|im_end|>"], special["<|endoftext|>"]}


def test_a_stop_text_ends_an_answer_that_its_grammar_allows_to_end():
    tokenizer = load_tokenizer("bytes")
    for rest, reason in (("/[ab]*/", "stop"), ('/[ab]*/ "."', "length")):
        grammar = Grammar(f"start: {rest}", tokenizer)
        keys = {"stop": ["a"], "logit_bias": {END: -100, ord("."): -100}}
        assert {x.finish_reason for x in noisy_answers(tokenizer, "", grammar, **keys)} == {reason}


def test_a_schema_holds_after_the_reasoning_that_a_template_opens():
    (backend := tokenizer_kinds.byte_level()).add_special_tokens(["</think>"])
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>\n{% endif %}"
    tokenizer_kinds.model_with(backend, settings={"chat_template": template})
    keys = {"json_schema": {"const": 1}, "logit_bias": {backend.token_to_id("</think>"): 4}}
    model, shown = fleetx.load_model("hf", **keys, seed=1), []
    found = model.chat([user("a")], on_text=lambda _, text: shown.append(text))
    thought, rest = model.engine.tokenizer.decode(found.token_ids[:-1]).split("</think>")
    assert (found.prompt, found.text, rest.strip()) == ("a<think>\n", "1", "1")
    assert found.reasoning == thought.strip() != "" and {*shown} == {"", "1"}
    assert vars(found).items() <= vars(model.respond([user("a")])).items()
    assert [x.text for x in model.generate(["a<think>", [user("a")]])] == ["1", "1"]
    # A validation's prompts are only tokens.
    engine = model.engine
    prompt = EncodedPrompt.of([user("a")], engine.template, "it")._replace(text="")
    completer = Completer([prompt], [0], engine.template, 64, model.config.generation)
    (rollout,) = completer.rollouts(engine.decoder, range(1))
    assert rollout.plain_text == "1" and backend.token_to_id("</think>") in rollout.token_ids


def test_a_grammar_is_compiled_once_and_keeps_no_tokenizer_alive(monkeypatch):
    monkeypatch.setattr(llguidance, "LLMatcher", compile_ := Mock(wraps=llguidance.LLMatcher))
    tokenizer = ByteTokenizer()
    answers = [noisy_answers(tokenizer, "", json_schema=SCHEMA) for _ in range(2)]
    assert answers[0] == answers[1] and compile_.call_count == 1
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def test_a_run_refuses_a_bad_schema_before_its_first_step():
    with pytest.raises(InputError, match="uniqueItems"):
        train("Generation.json_schema={type: array, uniqueItems: true}")


def searches_of(model, *requests, **completer_keys):
    """Each request has a prompt, and keys of `Generation`."""
    engine, found = model.engine, []
    for number, (prompt, keys) in enumerate(requests):
        config = model.config.generation.replace(**keys)
        encoded = [EncodedPrompt.of(prompt, engine.template, "the prompt")]
        rules = engine.template, engine.positions, config
        found.append(Completer(encoded, [number], *rules, **completer_keys).search(0))
    return found


def run(model, searches, size, has_room=lambda _: True):
    """Each one's tokens with their scores, and how many ran in each step."""
    batcher, counts = Batcher(model.engine.decoder, size, searches), []
    batcher.has_room = has_room
    while batcher.step():
        counts.append(len(batcher.running))
    return [[(x.tokens, x.log_probability) for x in own.results()] for own in searches], counts


@pytest.mark.usefixtures("kernels", "peer")
def test_a_constrained_search_changes_no_other_and_fails_alone():
    model, failures = load(max_dec_len=200), []
    requests = [("a", {}), ("b", {"json_schema": SCHEMA}), ("a", {"min_p": 0.1})]
    alone, _ = run(model, searches_of(model, *requests), 1)
    # No lexer can hold this pattern, which shows only once the answer gets there.
    huge = {"type": "array", "items": {"type": "string", "pattern": "^(a{1000}){1000}$"}}
    *others, doomed = searches_of(model, *requests, ("c", {"json_schema": huge | {"minItems": 1}}))
    doomed.on_failure = failures.append
    together, counts = run(model, [*others, doomed], 4)
    assert together[:3] == alone and counts[0] == 4
    assert len(failures) == 1 and "the JSON schema cannot be enforced" in str(failures[0])


@pytest.mark.usefixtures("both_paths")
def test_penalties_and_biases_follow_openais_formula(peer):
    keys = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": {"97": 3, END: -100}}
    (found,), expected = load().generate("abc", temperature=0, max_dec_len=30, **keys), []
    for _ in range(30):
        logits = their_logits(peer, [*b"abc", *expected])[-1, :257].clone()
        logits[[97, END]] += torch.tensor([3.0, -100.0])
        for token, count in Counter(expected).items():
            logits[token] -= count * 0.4 - 1.5
        expected.append(int(logits.argmax()))
    assert found.token_ids == expected and 3 < len(set(expected)) < 25
    with pytest.raises(InputError, match="names the token 257, but the vocabulary has only 257"):
        load().generate("abc", logit_bias={257: 1})


@given(st.integers(0, 99), st.floats(0.3, 3), st.floats(0.001, 0.9), st.sampled_from([0.6, 1.0]))
def test_min_p_keeps_the_tokens_that_transformers_keeps(seed, temperature, min_p, top_p):
    logits = np.random.default_rng(seed).normal(size=50).astype(np.float32)
    theirs = torch.tensor(logits[None]) / temperature
    for cut in (transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)):
        theirs = cut(None, theirs)
    ours = within_min_p(logits, Draw(0, 0, temperature, top_p=top_p), min_p)
    assert np.isfinite(ours).tolist() == theirs[0].isfinite().tolist()


@pytest.mark.usefixtures("both_paths")
def test_a_prompts_scores_are_those_of_transformers(peer, monkeypatch):
    monkeypatch.setattr("fleetx.inference.scoring._MOST_LOGITS", 4 * 257)
    prompt, engine = np.array([*b"To be, or not"], np.int32), load().engine
    theirs = their_logits(peer, prompt.tolist()[:-1])[:, :257].log_softmax(1)
    for count in (0, 1, 3):
        found = engine.prompt_scores(prompt, count)
        for score, row, token in zip(found, theirs, prompt[1:], strict=True):
            assert score.log_probability == pytest.approx(row[token].item(), abs=1e-4)
            values, tokens = row.topk(count)
            assert [token for token, _ in score.alternatives] == tokens.tolist()
            assert [x for _, x in score.alternatives] == pytest.approx(values.tolist(), abs=1e-4)
    assert engine.prompt_scores(prompt[:1], 1) == []


@pytest.mark.usefixtures("kernels", "peer")
def test_a_search_knows_its_cached_tokens_and_may_want_none():
    model, text, started = load(), "To be, or not to be", []
    requests = (text, {}), (f"{text}: that", {}), ("other", {"max_dec_len": 0})
    for own in (searches := searches_of(model, *requests)):
        own.on_start = lambda: started.append(1)
    found, _ = run(model, searches, 1)
    assert [x.cached_tokens for x in searches] == [0, len(text), 0]
    assert found[2] == [([], 0)] and len(started) == 3


def test_a_final_message_is_continued_from_where_transformers_leaves_it():
    (backend := tokenizer_kinds.byte_level()).add_special_tokens(["<|im_start|>", "<|im_end|>"])
    settings = {"chat_template": CHATML}
    tokenizer_kinds.model_with(backend, settings=settings, max_position_embeddings=256)
    model, chat = fleetx.load_model("hf", temperature=0, max_dec_len=4), [user("a"), assistant("b")]
    found = model.chat(chat, continue_final_message=True)
    theirs = transformers.AutoTokenizer.from_pretrained("hf")
    text = theirs.apply_chat_template(chat, tokenize=False, continue_final_message=True)
    assert (found.prompt, found.token_ids) == (text, model.generate(text)[0].token_ids)
    with pytest.raises(InputError, match="only a final message of the assistant's"):
        model.chat(chat[:1], continue_final_message=True)
    with pytest.raises(InputError, match="continued cannot follow a schema"):
        model.chat(chat, continue_final_message=True, json_schema=SCHEMA)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_chats_fill_the_context_together_and_a_pause_changes_no_bit(kind, monkeypatch):
    def with_room(tokens, size=4):
        searches = searches_of(model, *requests, fills_context=True)
        return run(model, searches, size, lambda own: sum(x.reserved for x in own) <= tokens)

    monkeypatch.setattr(search, "_FIRST_RESERVE", 8)
    random_model(kind, max_position_embeddings=64)
    model, chat = load(logit_bias={END: -100}), [user("a")]
    beams = {"decode_strategy": "beam_search", "num_beams": 2}
    digits = {"json_schema": json.dumps({"type": "string", "pattern": "^[0-9]{60}$"})}
    requests = [(chat, x) for x in ({}, {"num_return_sequences": 2}, beams, digits)]
    alone, steps = with_room(999, size=1)
    left = 64 - len("user: a\nassistant:")
    assert {len(tokens) for own in alone for tokens, _ in own} == {left}
    assert with_room(999) == (alone, [4] * left)
    crowded, counts = with_room(60)
    assert crowded == alone and counts[:7] == [4] * 7 and 1 in counts and sum(counts) > len(steps)
    # What memory cannot hold even alone ends there, however busy the batch is.
    cut, _ = with_room(20)
    assert cut == with_room(20, size=1)[0] and cut[0][0][0] == alone[0][0][0][:18]


def test_chats_without_a_limit_are_served_together_in_a_context_that_exceeds_memory(monkeypatch):
    random_model(max_position_embeddings=1 << 18)
    model = load(logit_bias={END: -100})
    monkeypatch.setattr(model.engine, "spare_bytes", lambda: 30e6)  # for 50,000 tokens
    with served(model) as client:
        ask = partial(client.chat.completions.create, model="m", messages=[user("a")], stream=True)
        with ask() as first, ask() as second:
            for chunks in zip(islice(first, 1100), islice(second, 1100), strict=True):
                assert [x.choices[0].finish_reason for x in chunks] == [None, None]
            assert client.plain.get("/health").json()["requests"] == 2
