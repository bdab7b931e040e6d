"""llama.cpp runs the GGUF files that `convert` writes. `make test-llama-cpp` runs these."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers

import fleetx
from fleetx import InputError
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE, QWEN2_WORDS, split_then_bytes
from fleetx.verification.ranks import free_ports
from tests import tokenizer_kinds as kinds
from tests.families import LONGROPE
from tests.gguf_models import DIFFERENT, RUNNABLE, save
from tests.helpers import TEXT, train, trained_config
from tests.peers import GRANITE, LLAMA3, YARN, their_logits
from tests.test_references import SMOLLM2

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's programs"),
]

PROMPT, NEW_TOKENS = "7 green bottles, 49 on", 12
WIDE = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 256}
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
SMALL = ["--threads", "1", "--fit", "off", "--no-warmup"]
TEXT_IDS = list(b"To be, or not to")


@contextmanager
def served(path, *options):
    """Yields a function that posts to llama-server."""
    (port,), client = free_ports(1), build_opener(ProxyHandler({}))
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-c", "256"]

    def post(route, body):
        return json.load(client.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()))

    with (
        Path("server.log").open("w") as log,
        subprocess.Popen([*command, *EXACT, *SMALL, *options], stdout=log, stderr=log) as server,
    ):
        try:
            while True:
                assert server.poll() is None, Path("server.log").read_text()[-2000:]
                with suppress(OSError):
                    client.open(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.02)
            yield post
        finally:
            server.kill()


def assert_continues_alike(source, prompt=PROMPT, **options):
    fleetx.convert(source, "model.gguf", "gguf", **options)
    greedy = f"Generation={{decode_strategy: greedy_search, max_dec_len: {NEW_TOKENS}}}"
    (ours,) = fleetx.generate(trained_config(source, greedy), [prompt])
    # Any byte may come from a random model, and the server refuses to show those that are no text.
    request = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "stream": False}
    with served("model.gguf") as post:
        answer = post("completion", request | {"return_tokens": True, "samplers": ["temperature"]})
    assert answer["tokens"] == ours.token_ids


def trained(tokenizer, model):
    kinds.save(tokenizer, "words")
    sizes = "Model={tokenizer: words, hidden_size: 64, max_position_embeddings: 32}"
    train(sizes, f"Model={{{model}}}", "Engine.max_steps=40")


def test_smollm2_continues_as_generate_does():
    assert_continues_alike(SMOLLM2, "The history of the printing press begins")
    assert gguf.GGUFReader("model.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"
    with served("model.gguf") as post:
        found = post("tokenize", {"content": PROBE})["tokens"]
    assert found == load_tokenizer(SMOLLM2).encode([PROBE])[0].tolist()


@pytest.mark.parametrize("tokenizer", ["bytes", "openai-community/gpt2"])
def test_a_gpt2_trained_here_continues_as_generate_does(tokenizer):
    train(f"Model={{tokenizer: {tokenizer}, max_position_embeddings: 64}}", "Engine.max_steps=40")
    assert_continues_alike("out")


@pytest.mark.parametrize(
    ("make", "kind", "options"),
    [
        (kinds.byte_level, "qwen3", {"head_dim": 24}),
        (kinds.byte_level, "mixtral", {}),
        (kinds.byte_level, "qwen3_moe", {"norm_topk_prob": True}),
        (kinds.byte_level, "granitemoe", GRANITE),
        (
            kinds.byte_level,
            "qwen3",
            {"rope_scaling": YARN | {"original_max_position_embeddings": 64}},
        ),
        (kinds.byte_level, "qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        (kinds.sentencepiece_like, "llama", {"rope_scaling": LLAMA3, "attention_bias": True}),
        (kinds.sentencepiece_like, "llama", {"head_dim": 8, "mlp_bias": True}),
        (kinds.sentencepiece_like, "mistral", {"sliding_window": 64}),
        (kinds.byte_level, "gpt2", {"tie_word_embeddings": False}),
    ],
)
def test_each_family_continues_as_generate_does(make, kind, options):
    kinds.ascii_model_with(make(), kind, **WIDE | json.loads(json.dumps(options)))
    assert_continues_alike("hf", allow_differences="sliding_window" in options)


def continued(prompt=TEXT_IDS, path="model.gguf", options=()):
    """The greedy tokens, and at each step the log-probabilities of the likeliest, by their ids."""
    request = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "n_probs": 8}
    with served(path, *options) as post:
        steps = post("completion", request)["completion_probabilities"]
    likeliest = [{x["id"]: x["logprob"] for x in step["top_logprobs"]} for step in steps]
    return [step["id"] for step in steps], likeliest


def errors_against(peer, tokens, likeliest, prompt=TEXT_IDS):
    """The largest of each step."""
    expected = their_logits(peer, prompt + tokens).log_softmax(-1)[len(prompt) - 1 : -1]
    steps = zip(expected.numpy(), likeliest, strict=True)
    return [abs(row[list(found)] - list(found.values())).max() for row, found in steps]


def assert_computes_alike(peer, prompt=TEXT_IDS):
    tokens, likeliest = continued(prompt)
    # llama.cpp looks GELU up in a table of float16 values.
    has_gelu = [module for module in peer.modules() if "GELU" in type(module).__name__]
    for gelu in has_gelu:
        gelu.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
        gelu.register_forward_hook(lambda _, inputs, output: output.half().float())
    assert max(errors_against(peer, tokens, likeliest, prompt)) < (5e-3 if has_gelu else 1e-4)
    greedy = f"Generation={{decode_strategy: greedy_search, max_dec_len: {NEW_TOKENS}}}"
    config = trained_config("hf", "Model.tokenizer=bytes", greedy)
    assert fleetx.generate(config, [bytes(prompt).decode()])[0].token_ids == tokens


def to_gguf(source="hf", **options):
    Path("model.gguf").unlink(missing_ok=True)
    fleetx.convert(source, "model.gguf", "gguf", tokenizer="bytes", **options)


@pytest.mark.parametrize("name", RUNNABLE)
def test_each_model_has_transformers_probabilities_and_generates_tokens(name):
    peer = save(name)
    to_gguf()
    assert_computes_alike(peer)


@pytest.mark.parametrize("name", [x for x in DIFFERENT if "window" in DIFFERENT[x]])
def test_a_window_that_it_lacks_changes_nothing_in_the_shorter_context(name):
    peer = save(name, sliding_window=30)
    to_gguf(allow_differences=True)
    assert_computes_alike(peer)


@pytest.mark.parametrize("name", ["phi3 with partial longrope", "llama with longrope"])
@pytest.mark.parametrize("original", [12, 256])
def test_longrope_agrees_where_the_text_and_the_context_are_both_long_or_both_short(name, original):
    scaling = LONGROPE | {"original_max_position_embeddings": original, "factor": 4.0}
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 1024}
    peer = save(name, rope_scaling=scaling, **lengths)
    to_gguf(allow_differences=True)
    assert_computes_alike(peer)


def test_gpt_oss_differs_only_by_the_ends_of_yarns_ramp():
    save("gpt_oss")
    to_gguf(allow_differences=True)
    scaling = YARN | {"factor": 32.0, "original_max_position_embeddings": 4096}
    Path("hf").rename("untruncated")
    assert_computes_alike(save("gpt_oss", rope_parameters=scaling))


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek_v3", "gpt_oss truncated"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                *("ernie4_5", "ernie4_5_moe", "granitemoehybrid with experts and no positions"),
                *("smollm3", "phi3 with partial rope", "gemma3_text", "olmo3", "qwen2_moe"),
                *("glm4_moe with groups", "qwen3_5", "qwen3_5_moe", "lfm2"),
                "qwen3_next as published",
                *("lfm2_moe unscaled", "gemma4_text", "gemma4_text with experts"),
            )
        ),
    ],
)
def test_shorter_types_keep_the_probabilities(name):
    peer = save(name, wide=True)
    # The median skips the steps at which rounding makes a router choose another expert.
    for dtype, bound in {"float16": 0.01, "bfloat16": 0.08, "q8_0": 0.2}.items():
        to_gguf(dtype=dtype)
        assert np.median(errors_against(peer, *continued())) < bound


def test_a_folder_that_is_named_after_phi3_keeps_its_tokenizer():
    peer = save("phi3 with partial rope")
    to_gguf(str(shutil.copytree("hf", "my-Phi3")))
    assert_computes_alike(peer)


@pytest.mark.slow
def test_granite_4_continues_as_generate_does():
    assert_continues_alike("ibm-granite/granite-4.0-350m", "The history of the printing press")


@pytest.mark.parametrize(
    ("splitter", "name"),
    [
        (pre_tokenizers.ByteLevel(False), "gpt-2"),
        (
            pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
            "smollm",
        ),
        (split_then_bytes(QWEN2_WORDS), "qwen2"),
        (split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "llama-bpe"),
        (None, "default"),
    ],
)
def test_a_tokenizer_that_it_has_never_seen_gives_our_ids(splitter, name):
    backend = kinds.byte_level(splitter) if splitter else kinds.sentencepiece_like()
    kinds.model_with(backend, settings={"chat_template": kinds.TEMPLATE}, **WIDE, vocab_size=400)
    fleetx.convert("hf", "model.gguf", "gguf")
    fields, tokenizer = gguf.GGUFReader("model.gguf").fields, load_tokenizer("hf")
    assert fields["tokenizer.ggml.pre"].contents() == name
    assert fields["tokenizer.chat_template"].contents() == kinds.TEMPLATE
    with served("model.gguf") as post:
        for text in (TEXT[-300:], "it's  12345 o'clock,\n\n\tcafé 今天很好 🙂", PROBE):
            expected = tokenizer.with_prefix(tokenizer.encode([text])[0]).tolist()
            assert post("tokenize", {"content": text, "add_special": True})["tokens"] == expected


def test_a_chat_models_turns_keep_their_tokens_where_only_a_texts_start_gets_a_space():
    kinds.model_with(kinds.spacing_only_the_start(), settings={"chat_template": kinds.TEMPLATE})
    fleetx.convert("hf", "model.gguf", "gguf", allow_differences=True)
    text = "<s>the cat</s> sat<s>on"
    with served("model.gguf") as post:
        found = post("tokenize", {"content": text})["tokens"]
    assert found == load_tokenizer("hf").encode([text])[0].tolist()


def perplexity(source, dtype, text, length):
    fleetx.convert(source, path := f"{dtype}.gguf", "gguf", dtype=dtype)
    command = ["llama-perplexity", "-m", path, "-f", text, "-c", str(length), "--chunks", "8"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


@pytest.mark.parametrize("model", ["architecture: gpt2", "architecture: qwen3, head_dim: 16"])
def test_shorter_types_keep_the_perplexity(model):
    trained(kinds.byte_level(), model)
    exact, *others = (
        perplexity("out", x, "text.txt", 32) for x in ("float32", "q8_0", "float16", "bfloat16")
    )
    assert exact < 30
    assert others == pytest.approx([exact] * 3, rel=0.01)
    assert Path("q8_0.gguf").stat().st_size < 0.4 * Path("float32.gguf").stat().st_size


@pytest.mark.slow
def test_smollm2_in_q8_0_keeps_its_perplexity(public_data):
    text = public_data / "wikitext-103/wiki.valid.tokens"
    exact, short = (perplexity(SMOLLM2, dtype, text, 512) for dtype in ("float32", "q8_0"))
    assert short == pytest.approx(exact, rel=0.01)


def test_what_llama_cpp_lacks_is_refused():
    kinds.model_with(kinds.byte_level(), hidden_act="relu")
    with pytest.raises(InputError, match="llama cannot have the activation relu"):
        fleetx.convert("hf", "model.gguf", "gguf")
