"""llama.cpp tokenizes as fleetx does with the kinds of tokenizer that the families have."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from fleetx.checkpoint.formats.gguf_tokenizer import add_tokenizer, name_for, tokenizer_differences
from fleetx.data.tokenizers.growing import with_added_tokens
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE, QWEN2_WORDS, split_then_bytes
from tests import tokenizer_kinds as kinds
from tests.gguf_models import rewrite

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp's programs"),
]

CL100K = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, TAIL = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{TAIL}|{LEAD}{UPPER}+{LOWER}*{TAIL}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def splitting(*patterns, behavior="isolated", invert=False):
    steps = [pre_tokenizers.Split(Regex(x), behavior, invert) for x in patterns]
    return pre_tokenizers.Sequence([*steps, AS_BYTES])


def written(name="model", source="hf"):
    """Only the tokenizer, which is all that llama-tokenize reads."""
    tokenizer, writer = load_tokenizer(source), gguf.GGUFWriter("words.gguf", "llama")
    writer.add_name(name_for(tokenizer, name))
    add_tokenizer(writer, tokenizer, tokenizer.vocab_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokenizer


def tokenize(text, *options):
    Path("text").write_bytes(text.encode())
    command = ["llama-tokenize", "-m", "words.gguf", "-f", "text", "--no-escape", *options]
    return subprocess.run(command, capture_output=True, check=True, errors="replace")


def assert_same_ids(tokenizer, text):
    expected = tokenizer.with_prefix(tokenizer.encode([text])[0]).tolist()
    assert json.loads(tokenize(text, "--ids").stdout) == expected


def learnt_on_the_probe(splitter):
    """So that its merges reach across any place where llama.cpp would fail to split, or split."""
    backend = kinds.byte_level(splitter)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([PROBE], trainer)
    return backend


@pytest.mark.parametrize(
    ("splitter", "rule"),
    [
        (split_then_bytes(CL100K), "llama-bpe"),  # GLM-4.5, SmolLM3 and LFM2
        (splitting(CL100K, behavior="removed", invert=True), "llama-bpe"),  # Phi-4 and OLMo
        (split_then_bytes(QWEN2_WORDS), "qwen2"),
        (split_then_bytes(QWEN35), "qwen35"),
        (splitting(*DEEPSEEK), "deepseek-v3"),
        (splitting(O200K), "gpt-4o"),  # gpt-oss
        (splitting(O200K, behavior="removed", invert=True), "gpt-4o"),  # Phi-4-mini
    ],
)
def test_a_text_is_split_into_the_same_words(splitter, rule):
    kinds.save(learnt_on_the_probe(splitter))
    tokenizer, text = written(), PROBE
    assert gguf.GGUFReader("words.gguf").fields["tokenizer.ggml.pre"].contents() == rule
    if rule == "gpt-4o":
        (difference,) = tokenizer_differences(tokenizer)
        assert "at combining marks" in difference
        text = PROBE.replace("हिन्दी", "x").replace("Жук", "жук")
    else:
        assert not [*tokenizer_differences(tokenizer)]
    assert_same_ids(tokenizer, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-4.0-350m",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_published_tokenizers_give_the_same_ids(name):
    tokenizer = written(source=name)
    assert not [*tokenizer_differences(tokenizer)]
    assert_same_ids(tokenizer, PROBE + " a\n".join(tokenizer.special_tokens()))


@pytest.mark.parametrize("kind", [kinds.byte_level, kinds.sentencepiece_like])
def test_a_users_added_tokens_give_the_same_ids(kind):
    kinds.save(kind())
    grown, _ = with_added_tokens(load_tokenizer("hf"), [" the cat", "Zürich", "<|北|>"])
    for name, content in grown.files().items():
        Path("hf", name).write_bytes(content)
    assert_same_ids(written(), "See the cat in Zürich<|北|>, the cats.")


def save_gemma_model():
    symbols = ("\n", "\n\n", "▁▁", "▁▁▁", "<end_of_turn>")
    options = {"add_dummy_prefix": False, "user_defined_symbols": symbols}
    kinds.save_pieces(options, tokenizer_class="GemmaTokenizer")


def save_gemma_json():
    """Its runs of spaces are added tokens that no text spells, and merges make them."""
    definition = json.loads(kinds.sentencepiece_like().to_str())
    definition["model"]["vocab"]["▁▁"] = len(definition["model"]["vocab"])
    definition["model"]["merges"].insert(0, ["▁", "▁"])
    backend = Tokenizer.from_str(json.dumps(definition))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_tokens([AddedToken(x, normalized=False) for x in ("▁▁", "\n\n")])
    backend.add_special_tokens(["<end_of_turn>"])
    kinds.save(backend)


def save_phi3():
    backend = kinds.sentencepiece_like()
    backend.add_special_tokens(["<|endoftext|>"])
    for token in ("</s>", "<|end|>"):
        backend.add_special_tokens([AddedToken(token, normalized=False, rstrip=True)])
    kinds.save(backend)


@pytest.mark.parametrize(
    "save",
    [kinds.save_ernie, lambda: kinds.save_pieces({}), save_gemma_model, save_gemma_json, save_phi3],
)
@pytest.mark.parametrize("name", ["out", "my-Phi3"])
def test_sentencepiece_and_its_likes_give_the_same_ids_under_any_name(save, name):
    save()
    tokenizer = written(name)
    assert not [*tokenizer_differences(tokenizer)]
    added = [x.content for x in tokenizer.backend.get_added_tokens_decoder().values()]
    beside = (f"{x}the{x} cat{x}\n sat" for x in added if "▁" not in x)
    assert_same_ids(tokenizer, PROBE + "".join(beside))


@pytest.mark.parametrize("kind", ["gemma4", "lfm2"])
def test_the_kinds_that_only_its_converter_writes_are_read(kind):
    backend = kinds.byte_level(split_then_bytes(CL100K))
    if kind == "gemma4":
        backend = kinds.sentencepiece_like()
        backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_special_tokens(["<|channel>"])
    kinds.save(backend)
    source, keys = written(), {"add_bos_token": None, "pre": kind}
    if kind == "gemma4":
        merges = [" ".join(pair) for pair in source.definition()["model"]["merges"]]
        keys |= {"model": kind, "merges": merges, "scores": None}
    Path("words.gguf").rename("model.gguf")
    rewrite("words.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    tokenizer, text = load_tokenizer("words.gguf"), f"{PROBE}<|channel>the cat"
    assert tokenizer.encode([text])[0].tolist() == source.encode([text])[0].tolist()
    assert len(tokenizer.prefix) == 1 and "<|channel>" in tokenizer.special_tokens()
    assert_same_ids(tokenizer, text)


@pytest.mark.parametrize("save", [save_gemma_model, save_gemma_json])
def test_a_run_of_spaces_is_printed_as_spaces(save):
    save()
    token = written().vocabulary()["▁▁"]
    assert f"{token} -> '  '" in tokenize("a  1").stdout


def test_a_symbol_that_it_cannot_keep_whole_is_a_difference():
    kinds.save_pieces({"user_defined_symbols": ("<b>",)})  # an added token would get a space
    assert "some texts" in next(tokenizer_differences(load_tokenizer("hf")))


@pytest.mark.parametrize(
    ("ends", "of_a_turn"),
    [([], "<|end_of_sentence|>"), (["<|im_end|>", "<|call|>", "<|observation|>"], "<|user|>")],
)
def test_it_stops_at_the_token_that_ends_a_turn(ends, of_a_turn):
    (backend := kinds.byte_level()).add_special_tokens([*ends, of_a_turn])
    kinds.save(backend, chat_template=kinds.TEMPLATE.replace("\n", of_a_turn))
    generation = {"eos_token_id": [backend.token_to_id(end) for end in ends]}
    Path("hf/generation_config.json").write_text(json.dumps(generation))
    assert not [*tokenizer_differences(written())]
    stops = re.findall(r"EOG token += \d+ '(.*)'", tokenize("a").stderr)
    assert set(stops) == {"<|endoftext|>", *ends, of_a_turn}
