"""A tokenizer that is only SentencePiece's tokenizer.model."""

import json
import random
from importlib import import_module
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

import fleetx
from fleetx import InputError
from fleetx.common.console import hush_libraries
from fleetx.common.hub import find_file
from fleetx.common.text import BLOCK_CHARACTERS
from fleetx.data.pretraining import preprocess
from fleetx.data.pretraining.token_files import open_token_file
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.loading import load_tokenizer, tokenizer_beside
from fleetx.data.tokenizers.pipelines import PROBE
from fleetx.inference.transcript import Transcript
from tests import tokenizer_kinds as kinds
from tests.helpers import assert_same_bits, ids_of, small_config, tensors, train
from tests.mock_hub import serving_hub
from tests.peers import random_model

LOSSLESS = {
    "llama": {},
    "ernie": kinds.ERNIE_PIECES,
    "gemma": {"add_dummy_prefix": False, "user_defined_symbols": ("\n", "\n\n", "▁▁", "▁▁▁")},
    "symbols": {"user_defined_symbols": ("<b>", "<b><i>", "a.b")},
    "spaces": {"allow_whitespace_only_pieces": True, "split_by_whitespace": False},
}
LOSSY = {
    "no_fallback": {"byte_fallback": False, "remove_extra_whitespaces": True},
    "nfkc": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    "unigram": {"model_type": "unigram", "user_defined_symbols": ("<b>",)},
    "t5": {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "byte_fallback": False},
}
WORDS = [
    "the",
    " cat",
    " ",
    "    ",
    "\n",
    "\r\n",
    "\t",
    "0",
    "11",
    "今天",
    "潮",
    "🙂",
    "<b>",
    "<i>",
]
WORDS += ["a.b", "<0x41>", "ﬁ", "ｅ", "\u0301", "\u1100\u1161", "<mask:1>", "\0", "bottles"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=9).map("".join)


def saved(options=(), **config):
    kinds.save_pieces(dict(options), **config)
    return load_tokenizer("hf"), SentencePieceProcessor(model_file="hf/tokenizer.model")


def ids(tokenizer, text):
    return tokenizer.with_prefix(tokenizer.encode([text])[0]).tolist()


@pytest.mark.parametrize("kind", LOSSLESS | LOSSY)
def test_the_ids_are_sentencepieces(kind):
    ours, theirs = saved((LOSSLESS | LOSSY)[kind])

    @settings(max_examples=60)
    @given(st.lists(TEXTS, max_size=3))
    def check(texts):
        found = [x.tolist() for x in ours.encode(texts)]
        assert found == [theirs.encode(text) for text in texts]
        if kind in LOSSLESS:  # as other programs get it, and as it is streamed
            assert found == [ours.backend.encode(text).ids for text in texts]
            for tokens in found:
                transcript = Transcript(ours, [])
                for token in tokens:
                    transcript = transcript.extended(token)
                assert transcript.text == ours.decode(tokens) == theirs.decode(tokens)

    check()
    assert [x.tolist() for x in ours.encode([PROBE] * 4)] == theirs.encode([PROBE] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    ["google-t5/t5-small/spiece.model", "FacebookAI/xlm-roberta-base/sentencepiece.bpe.model"],
)
def test_published_models_give_sentencepieces_ids(file):
    Path("a.model").write_bytes(find_file(*file.rsplit("/", 1)).read_bytes())
    texts = [PROBE, *("".join(random.Random(n).choices(WORDS, k=12)) for n in range(300))]
    found = [x.tolist() for x in load_tokenizer("a.model").encode(texts)]
    assert found == SentencePieceProcessor(model_file="a.model").encode(texts)


def test_ernies_files_load_from_a_folder_the_file_and_the_hub_without_their_code():
    kinds.save_ernie()
    Path("hf/tokenization_ernie4_5.py").write_text("raise SystemExit")
    theirs = SentencePieceProcessor(model_file="hf/tokenizer.model")
    start, end = map(theirs.piece_to_id, ["<|begin_of_sentence|>", "<|end_of_sentence|>"])
    expected = [start, *theirs.encode("the 12"), end, len(theirs) + 1, *theirs.encode(" cat"), 2]
    hush_libraries()
    with serving_hub() as server:
        server.publish("hf", "main")
        for name in ("hf", "hf/tokenizer.model", tokenizer_beside("org/open")):
            ours = load_tokenizer(name)
            text = "<|begin_of_sentence|>the 12<|end_of_sentence|><|LOC_1|> cat</s>"
            assert ids(ours, text) == expected and ours.decode(expected) == text
            assert (ours.end_ids, ours.vocab_size) == ((2,), len(theirs) + 2)
            assert {"<|end_of_sentence|>", "<|LOC_1|>"} <= ours.special_tokens().keys()


SPECIAL_TEXTS = ["the cat", " the", "the</s>cat<|end|> \n sat", "<|end|>the <b>cat", "a<|x|>b", ""]
ADDED = {"<|end|>": {"special": True, "rstrip": True}, "<|x|>": {"normalized": True}}


@pytest.mark.parametrize(
    "config",
    [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}, {"add_bos_token": False}],
    ids=str,
)
def test_added_tokens_and_prefixes_are_those_of_transformers_also_after_an_export(
    config, monkeypatch
):
    # transformers then takes its own description of the file, which imports under any protobuf.
    converters = import_module("transformers.convert_slow_tokenizer")
    monkeypatch.setattr(converters, "is_sentencepiece_available", lambda: False)
    options = {"user_defined_symbols": ("<b>",)}
    size = saved(options)[0].vocab_size
    added = {size + n: {"content": x, **flags} for n, (x, flags) in enumerate(ADDED.items())}
    ours, theirs = saved(
        options, tokenizer_class="LlamaTokenizer", added_tokens_decoder=added, **config
    )
    found = [ids(ours, text) for text in SPECIAL_TEXTS]
    assert found[-1] == ([1] if config.get("add_bos_token", True) else [])
    if "add_prefix_space" in config:
        assert [*map(ours.spelling, ids(ours, "7"))] == ["<s>", "7"]
    else:
        peer = transformers.PreTrainedTokenizerFast.from_pretrained("hf")
        expected = peer(SPECIAL_TEXTS, add_special_tokens=False)["input_ids"]
        assert [x.tolist() for x in ours.encode(SPECIAL_TEXTS)] == expected
        assert expected[0] == theirs.encode("the cat")
    random_model("llama", vocab_size=size + 2, bos_token_id=1, eos_token_id=2)
    fleetx.convert("hf", "ours", "fleetx")
    fleetx.convert("ours", "back", "hf")
    assert transformers.AutoTokenizer.from_pretrained("./back")(SPECIAL_TEXTS)["input_ids"] == found
    for name in ("ours", "back"):
        assert [ids(again := load_tokenizer(name), text) for text in SPECIAL_TEXTS] == found
        assert again.fingerprint == ours.fingerprint


@pytest.mark.parametrize("model_type", ["ernie4_5", "ernie4_5_moe", "phi3", "gemma3_text"])
def test_autotokenizer_takes_an_export_as_it_is_beside_each_family(model_type):
    kinds.save_ernie()
    transformers.AutoConfig.for_model(model_type).save_pretrained("back")
    for name, content in (ours := load_tokenizer("hf")).exported("hf", model_type).items():
        Path("back", name).write_bytes(content)
    text = f"<|begin_of_sentence|>{PROBE}<|LOC_0|> the<|end_of_sentence|>"
    assert not [*ours.export_differences("hf", model_type)]
    assert transformers.AutoTokenizer.from_pretrained("./back")(text).input_ids == ids(ours, text)


def test_a_control_symbol_in_a_text_counts_unless_the_settings_split_it():
    options, text = {"control_symbols": ("[INST]",)}, "[INST]the</s>"
    ours, theirs = saved(options)
    assert ids(ours, text) == [theirs.piece_to_id("[INST]"), *theirs.encode("the"), 2]
    assert ids(saved(options, split_special_tokens=True)[0], text) == theirs.encode(text)


def test_a_run_keeps_the_model_and_resumes_and_exports_without_its_source():
    ours, theirs = saved(LOSSY["nfkc"])
    text = "\u1100\u1161 ｅ\u0301"
    assert ours.backend.encode(text).ids != theirs.encode(text)
    train("Model.tokenizer=hf", out="whole")
    train("Model.tokenizer=hf", "Engine.max_steps=3")
    kinds.save_pieces({})
    train("Model.tokenizer=hf")
    assert_same_bits(tensors(), tensors("whole"))
    fleetx.export(small_config("Model.tokenizer=hf"))
    stored = {x.parent: load_tokenizer(str(x.parent)) for x in Path("out").rglob("tokenizer.json")}
    assert {"checkpoints" in folder.parts for folder in stored} == {True, False}
    for folder, tokenizer in stored.items():
        assert tokenizer.fingerprint == ours.fingerprint
        # Only an export leaves out the options with which the pieces were trained.
        assert (tokenizer.checksum == ours.checksum) == ("checkpoints" in folder.parts)
        assert ids(tokenizer.with_template("x", ["<|new|>"]), text) == theirs.encode(text)


def test_a_long_text_has_the_ids_of_the_whole():
    ours, theirs = saved()
    text = "".join(random.Random(0).choices(["the ", "cat, ", "12\n"], k=BLOCK_CHARACTERS)).strip()
    Path("long.txt").write_text(text)
    preprocess.preprocess_files([Path("long.txt")], GUESSED, ours, Path("t"))
    assert ids_of(open_token_file(Path("t_ids.npy"))) == [*theirs.encode(text), 2]


def test_an_export_that_would_change_the_ids_says_so():
    ours, _ = saved({"normalization_rule_name": "nmt_nfkc"})
    assert "cannot follow the SentencePiece model" in next(ours.export_differences("hf", "llama"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"IQ== 0\nIg== 1\nIw== 2\n", "is tiktoken's list of tokens"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda _: b"", "is damaged"),
        (lambda _: json.dumps({"a": 1}).encode(), "is damaged"),
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: data[: 2 + data[1]], "its settings are missing"),
        (lambda data: data.replace(b"<0x41>", b"<0x42>"), "is damaged"),
        (lambda data: data.replace(b"cat", b"c\xfft"), "is damaged"),
    ],
)
def test_a_file_that_is_no_model_is_refused(change, message):
    kinds.save_pieces({})
    (path := Path("hf/tokenizer.model")).write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_tokenizer("hf")


@pytest.mark.parametrize("options", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}])
def test_a_setting_that_we_lack_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        saved(options)
