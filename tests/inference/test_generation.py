"""Generation against transformers, and against its own promises."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError, api
from fleetx.cli.generate import Printer
from fleetx.config.generation_section import GenerationConfig
from fleetx.data.readers.prompts import read_prompts
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.inference.completions import Completer
from fleetx.inference.draws import Draw, candidates, reference_draws
from tests.helpers import SMALL, run_command, small_config, train, trained_config
from tests.peers import END, random_gpt2, their_logits

PROMPTS = ["a", "To be, ", "", "é or not to be"]


@pytest.fixture
def peer():
    """End-of-text is likely, so that sequences end at different steps."""
    model = random_gpt2()
    model.transformer.wte.weight[END] += 0.8 * model.transformer.ln_f.bias
    model.save_pretrained("hf")
    return model


def generate(prompts, *overrides, weights="hf", **settings):
    given = f"Generation={json.dumps({'max_dec_len': 12} | settings)}"
    return fleetx.generate(
        trained_config(weights, "Model.tokenizer=bytes", given, *overrides), prompts
    )


def their_sequences(peer, prompt, **options):
    ids = torch.tensor([list(prompt.encode()) or [END]])
    found = peer.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=12,
        do_sample=False,
        pad_token_id=END,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = [row[ids.shape[1] :].tolist() for row in found.sequences]
    return [row[: row.index(END) + 1] if END in row else row for row in rows], found


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("penalty", "minimum"), [(1.0, 0), (1.5, 0), (0.8, 5)])
def test_greedy_batches_continue_as_transformers_does_alone(peer, penalty, minimum):
    found = generate(
        PROMPTS, decode_strategy="greedy_search", repetition_penalty=penalty, min_dec_len=minimum
    )
    for prompt, completion in zip(PROMPTS, found, strict=True):
        (expected,), _ = their_sequences(
            peer, prompt, repetition_penalty=penalty, min_new_tokens=minimum
        )
        assert (completion.prompt, completion.token_ids) == (prompt, expected)
        assert completion.text == bytes(x for x in expected if x != END).decode(errors="replace")
        assert completion.finish_reason == ("stop" if END in expected else "length")


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0},
        {"num_beams": 2, "length_penalty": 2.0, "repetition_penalty": 1.3},
    ],
)
def test_beam_search_returns_what_transformers_returns(peer, options):
    found = generate(PROMPTS, **options, min_dec_len=2)
    theirs = [their_sequences(peer, prompt, **options, min_new_tokens=2) for prompt in PROMPTS]
    assert [c.token_ids for c in found] == [row for rows, _ in theirs for row in rows]
    scores = torch.cat([output.sequences_scores for _, output in theirs])
    assert [c.score for c in found] == pytest.approx(scores.tolist(), abs=1e-4)
    if options["num_beams"] == 4:
        assert {c.token_ids[-1] == END for c in found} == {True, False}


def test_samples_depend_on_the_seed_and_the_prompt_alone(peer):
    def sample(prompts, *overrides, **settings):
        return [
            c.token_ids for c in generate(prompts, *overrides, num_return_sequences=2, **settings)
        ]

    together = sample([*PROMPTS, "a"], min_dec_len=4)
    assert len(set(map(tuple, together))) == 10
    assert sample([*PROMPTS, "a"], min_dec_len=4, batch_size=2) == together
    assert sample(PROMPTS[1:2], min_dec_len=4) == together[2:4]
    assert sample(PROMPTS[1:2], "Global.seed=1", min_dec_len=4) != together[2:4]


def test_a_score_is_the_mean_log_probability(peer):
    for completion in generate(["To be"], temperature=1.5, num_return_sequences=3):
        logits = their_logits(peer, [*b"To be", *completion.token_ids[:-1]])[4:]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(completion.token_ids))
        assert completion.score == pytest.approx(-loss.item(), abs=1e-4)


@given(st.integers(0, 99), st.floats(0.2, 3), st.integers(1, 40), st.floats(0.05, 1))
def test_the_filters_are_transformers(seed, temperature, top_k, top_p):
    logits = 3 * np.random.default_rng(seed).standard_normal(30, np.float32)
    expected = torch.tensor(logits[None], dtype=torch.float64) / temperature
    for warper in transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p):
        expected = warper(None, expected)
    draw = Draw(0, 0, temperature, top_k=top_k, top_p=top_p)
    weights = np.bincount(*candidates(logits, draw), minlength=30)
    np.testing.assert_allclose(weights / weights.sum(), expected.softmax(1)[0], atol=1e-5)


def test_tokens_are_drawn_in_their_proportions(peer):
    drawn = generate(["a"], num_return_sequences=3000, max_dec_len=1, temperature=2, top_k=6)
    logits, ids = (their_logits(peer, b"a")[0] / 2).topk(6)
    counts = np.bincount([completion.token_ids[0] for completion in drawn], minlength=257)
    assert counts[ids].sum() == 3000
    np.testing.assert_allclose(counts[ids] / 3000, logits.softmax(0), atol=0.03)


def test_an_id_that_the_tokenizer_lacks_is_never_generated():
    model = random_gpt2(vocab_size=260)
    table = model.transformer.wte.weight
    table[257], table[258] = 100 * table[0], -100 * table[0]  # one of the two always wins
    model.save_pretrained("hf")
    assert their_logits(model, b"a")[0].argmax() >= 257
    for settings in ({"temperature": 0}, {"num_return_sequences": 9}, {"num_beams": 2}):
        assert max(max(c.token_ids) for c in generate(["a"], **settings)) < 257


def test_text_stops_at_the_last_position_and_a_longer_prompt_is_refused(peer, logged):
    (completion,) = generate(["x" * 29], min_dec_len=12)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")
    assert "1 sequence ended early, at the last of the model's 32 positions" in logged.text
    with pytest.raises(InputError, match="prompt 2 has 40 tokens, too many for the model's 32"):
        generate(["a", "x" * 40])


class Recites:
    """A decoder that spells out one text."""

    border = None

    def __init__(self, text):
        self.tokens = iter([*text.encode(), END])

    def start(self, *_, **__):
        self.rows = 50 * np.eye(257, dtype=np.float32)[[next(self.tokens)]]

    advance = start

    def logits(self):
        return self.rows

    def draw(self, draws):
        return reference_draws(self.rows, draws, 257)


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_streaming_prints_whole_characters_as_they_come():
    terminal, seen = Terminal(), []
    printer = Printer(terminal, labelled=False)

    def show(prompt, text):
        printer.show(prompt, text)
        seen.append(terminal.getvalue())

    completer = Completer.of(["> "], ChatTemplate(ByteTokenizer()), 32, GenerationConfig(), seed=0)
    printer.finish(*completer.complete(Recites("é你🙂\x1b!"), range(1), show))
    assert list(dict.fromkeys(seen))[:4] == ["> ", "> é", "> é你", "> é你🙂"]
    assert terminal.getvalue() == "> é你🙂\ufffd!\n"


def test_the_streamed_text_is_that_of_the_completion_that_comes_next(peer):
    config, seen = trained_config("hf", "Model.tokenizer=bytes", "Generation.min_dec_len=9"), []
    found = api.stream_completions(config, ["a", "b"], lambda *shown: seen.append(shown))
    texts = {completion.prompt: completion.text for completion in found}
    assert len(seen) >= 9
    assert all(texts[prompt].startswith(text) for prompt, text in seen)


def test_prompt_files_hold_a_prompt_per_line():
    Path("prompts.txt").write_text("one \r\n\r\n二\r\n", "utf-16")
    Path("prompts.jsonl").write_text('{"prompt": "a\\nb"}\n\n{"Prompt": ""}\n')
    assert read_prompts("prompts.txt") == ["one ", "二"]
    assert read_prompts("prompts.jsonl") == ["a\nb", ""]
    Path("prompts.txt").write_text("\n")
    with pytest.raises(InputError, match="holds no prompt"):
        read_prompts("prompts.txt")


def test_the_command_continues_standard_input_from_the_configurations_own_run():
    with pytest.raises(InputError, match="no weights are named, and out holds no checkpoint"):
        fleetx.generate(small_config(), ["a"])
    train(out="output")
    short = "Generation.max_dec_len=5"
    done = run_command("generate", "-c", SMALL, "-o", short, "--json", stdin="3 green\n二\n")
    assert done.returncode == 0, done.stderr
    expected = fleetx.generate(small_config(short, "Model.pretrained=output"), ["3 green", "二"])
    assert [fleetx.Completion(**json.loads(x)) for x in done.stdout.splitlines()] == expected


def test_a_run_that_began_from_weights_is_preferred_to_them(peer):
    config = small_config("Model.pretrained=hf", "Generation.max_dec_len=5")
    before = fleetx.generate(config, ["a"])
    fleetx.train(config)
    after = generate(["a"], "Global.seed=7", weights="out", max_dec_len=5)
    assert fleetx.generate(config, ["a"]) == after != before
    config.model.module = "GPTGenerationModule"
    assert fleetx.generate(config, ["a"]) == after
    with pytest.raises(InputError, match="use fleetx generate"):
        fleetx.train(config)

    Path("out").rename("output")  # the default folder, which this configuration does not name
    overrides = ["Model.pretrained=hf", "Model.module=GPTGenerationModule"]
    other = fleetx.load_config(SMALL, [*overrides, "Generation.max_dec_len=5"])
    assert fleetx.generate(other, ["a"]) == before


def test_a_run_that_resumed_from_a_named_checkpoint_is_preferred_to_it():
    def scores(*overrides, out):
        config = small_config("Generation.max_dec_len=3", *overrides, out=out)
        return [completion.score for completion in fleetx.generate(config, ["a"])]

    train("Engine.max_steps=1", out="old")
    train("Engine.max_steps=3", named := "Engine.save_load.ckpt_dir=old", out="new")
    assert scores(named, out="new") == scores(out="new") != scores(out="old")
    assert scores("Engine.save_load.ckpt_dir=new", out="old") == scores(out="new")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode_strategy": "greedy_search", "num_return_sequences": 2}, "finds only 1"),
        ({"num_beams": 2, "num_return_sequences": 3}, "finds only 2"),
        ({"min_dec_len": 13}, "above max_dec_len 12"),
        ({"top_p": 0}, "greater than 0"),
    ],
)
def test_contradictory_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        generate(["a"], **settings)
