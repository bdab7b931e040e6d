"""`Model.added_tokens`, against transformers and peft."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.data.tokenizers.growing import old_pieces, with_added_tokens
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from tests import tokenizer_kinds as kinds
from tests.chats import DPO, prepare_chats
from tests.helpers import TEXT, assert_same_bits, column, small_config, tensors, train
from tests.models.test_families import assert_close
from tests.peers import random_model

TOKENS = ["n bottles", "Zürich", "<|北|>"]
ADD = f"Model.added_tokens=[{', '.join(map(repr, TOKENS))}]"
RUN = ["Model.pretrained=hf", ADD]
SAMPLE = "3 green bottles in Zürich<|北|>."
GEMMA = "gemma4_text"


def base(kind="llama", spare=0, **options):
    """The model in the folder `hf`, and its number of tokens."""
    size = (backend := kinds.byte_level()).get_vocab_size()
    options |= {"vocab_size_per_layer_input": size + spare} if kind == GEMMA else {}
    return kinds.model_with(backend, kind, vocab_size=size + spare, **options), size


def loaded(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def tables_of(model):
    weights = model.state_dict().items()
    return {name: x for name, x in weights if "embed_tokens" in name or "lm_head" in name}


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(
    ("kind", "spare", "is_tied"),
    [("llama", 0, True), ("llama", 1, False), ("llama", 9, True), (GEMMA, 0, True)],
)
def test_a_new_row_is_the_mean_of_its_old_pieces(kind, spare, is_tied):
    before, size = base(kind, spare, tie_word_embeddings=is_tied)
    train(*RUN, "Engine.max_steps=0")
    fleetx.convert("out", "grown", "hf")
    (after, tokenizer), (_, old) = loaded("grown"), loaded("hf")
    assert [tokenizer.encode(token) for token in TOKENS] == [[size], [size + 1], [size + 2]]
    assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE
    for name, table in tables_of(before).items():
        means = torch.stack([table[old.encode(token)].mean(0) for token in TOKENS])
        expected = torch.cat([table[:size], means, table[size + 3 :]])
        torch.testing.assert_close(tables_of(after)[name], expected)


def test_the_tokens_are_learnt_and_are_no_longer_new_to_later_runs(logged):
    _, size = base()
    train(*RUN, "Engine.max_steps=40", "Optimizer.lr.learning_rate=0.03")
    fleetx.convert("out", "grown", "hf")
    model, tokenizer = loaded("grown")
    (ours,) = fleetx.load_model("out").generate(["3 gree"], temperature=0, max_dec_len=3)
    theirs = model.generate(torch.tensor([tokenizer.encode("3 gree")]), max_new_tokens=3)
    assert ours.token_ids == theirs[0, -3:].tolist() and ours.text.startswith("n bottles")
    assert ours.token_ids[0] == size
    (with_keys,) = fleetx.generate(small_config(*RUN[1:], "Generation.top_k=1"), ["3 gree"])
    assert with_keys.token_ids[:3] == ours.token_ids

    train("Model.pretrained=grown", ADD, "Engine.max_steps=0", out="next")
    words = "gpt.embeddings.word_embeddings.weight"
    assert np.array_equal(tensors("next")[words], tensors()[words])
    assert "grown has 'n bottles', 'Zürich', '<|北|>' already" in logged.text


@pytest.mark.parametrize(("kind", "spare"), [("llama", 0), ("llama", 9), (GEMMA, 0)])
def test_lora_learns_them_resumes_and_goes_to_peft(kind, spare):
    before, size = base(kind, spare)
    run = [*RUN, "Model.lora.rank=2", "Data.Train.dataset.split=[9,1,0]", "Engine.max_steps=3"]
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=1")
    with pytest.raises(InputError, match=r"Model\.added_tokens: was"):
        train(*run, "Model.added_tokens=[Zürich]")
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))

    fleetx.convert("out", "merged", "hf")
    fleetx.convert("out", "adapter", "peft")
    merged, tokenizer = loaded("merged")
    trained = column("loss", split="eval")[-1]
    assert fleetx.evaluate("out")["loss"] == pytest.approx(trained, rel=1e-5)
    first = before.get_input_embeddings().weight[load_tokenizer("hf").encode(TOKENS)[0]].mean(0)
    assert (merged.get_input_embeddings().weight[size] - first).abs().max() > 1e-3
    before.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    adapted, ids = peft.PeftModel.from_pretrained(before, "adapter"), tokenizer.encode(SAMPLE)
    assert_close(logits(adapted, ids), logits(merged, ids))


def test_the_reference_of_dpo_has_the_same_rows():
    prepare_chats()
    train(*DPO, "Model.added_tokens=[the wall]", "Engine.max_steps=0")
    assert fleetx.evaluate("out", "pairs.jsonl")["reward_chosen"] == pytest.approx(0, abs=1e-5)


def test_the_byte_tokenizer_grows_and_resumes():
    train(ADD, out="unbroken")
    train(ADD, "Engine.max_steps=2")
    train(ADD)
    assert_same_bits(tensors(), tensors("unbroken"))
    assert load_tokenizer("out/checkpoints/step_00000006").encode(["Zürich"])[0].tolist() == [258]


def test_a_run_that_has_outgrown_its_vocab_size_resumes():
    kinds.save(backend := kinds.byte_level())
    run = ADD, "Model.tokenizer=hf", f"Model.vocab_size={backend.get_vocab_size()}"
    train(*run, "Engine.max_steps=0")
    assert train(*run, "Engine.max_steps=1").step == 1


SAVERS = {
    "bytes": lambda: kinds.save(kinds.byte_level()),
    "llama 2": lambda: kinds.save(kinds.sentencepiece_like()),
    "mistral": lambda: kinds.save(kinds.spacing_only_the_start()),
    "sentencepiece": kinds.save_ernie,
    "unigram": lambda: kinds.save_pieces({"model_type": "unigram", "add_dummy_prefix": False}),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_each_kind_of_tokenizer_agrees_with_transformers(kind, logged):
    SAVERS[kind]()
    grown, new = with_added_tokens(old := load_tokenizer("hf"), [*TOKENS, "e"])
    ids = range(old.vocab_size, grown.vocab_size)
    assert new[:3] == TOKENS
    assert old_pieces(grown, new) == dict(zip(ids, map(list, old.encode(new)), strict=True))
    Path("grown").mkdir()
    for name, content in grown.exported("hf", "llama").items():
        Path("grown", name).write_bytes(content)
    ours = grown.encode([SAMPLE])[0].tolist()
    theirs = transformers.AutoTokenizer.from_pretrained("grown")
    assert ours == theirs.encode(SAMPLE, add_special_tokens=False) and {*ids[:3]} < {*ours}
    assert (grown.decode(ours) != SAMPLE) == ("puts a space" in logged.text) == (kind == "llama 2")


def test_a_gguf_file_keeps_them():
    base(hidden_size=32, intermediate_size=64)
    fleetx.convert("hf", "base.gguf", "gguf", dtype="q8_0")
    train("Model.pretrained=base.gguf", ADD, "Model.lora.base_type=int8", "Engine.max_steps=1")
    fleetx.convert("out", "grown.gguf", "gguf")
    ours, read = map(load_tokenizer, ["out/checkpoints/step_00000001", "grown.gguf"])
    ids = ours.encode([SAMPLE])[0].tolist()
    assert (read.encode([SAMPLE])[0].tolist(), read.decode(ids)) == (ids, SAMPLE)


def test_token_files_must_come_from_the_grown_tokenizer(logged):
    base()
    train(*RUN, "Engine.max_steps=2", out="from text")
    preprocess = ["preprocess", "text.txt", "--tokenizer", "hf", "--output"]
    assert main([*preprocess, "old"]) == main([*preprocess, "new", "--added-tokens", *TOKENS]) == 0
    with pytest.raises(InputError, match=r"old_ids\.npy was not made with .* --added-tokens"):
        train(*RUN, "Data.Train.dataset.input_dir=old")
    train(*RUN, "Engine.max_steps=2", "Data.Train.dataset.input_dir=new")
    assert_same_bits(tensors(), tensors("from text"))
    assert "holds none" not in logged.text
    np.save("foreign.npy", load_tokenizer("hf").encode([TEXT])[0])
    train(*RUN, "Engine.max_steps=1", "Data.Train.dataset.input_dir=foreign.npy", out="foreign")
    assert "foreign.npy holds none of Model.added_tokens" in logged.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{added_tokens: [ab, '']}", "should have no empty token"),
        ("{added_tokens: [ab, cd, ab]}", "should have 'ab' only once"),
        ("{added_tokens: [Ġ]}", "'Ġ' is how the tokenizer bytes spells its token for ' '"),
        ("{added_tokens: [ab], lora: {train_embeddings: false}}", "could not learn"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    random_model()
    with pytest.raises(InputError, match=message):
        train("Model.pretrained=hf", "Model.tokenizer=bytes", f"Model={keys}")


def test_tokens_that_exist_change_nothing():
    tokenizer = ByteTokenizer()
    assert with_added_tokens(tokenizer, ["a", "<|endoftext|>"]) == (tokenizer, [])
