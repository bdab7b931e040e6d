"""A model is loaded and written as its files describe it, or refused."""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import processors

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import foreign
from fleetx.data.tokenizers.library import END_OF_TEXT, ByteTokenizer
from fleetx.spec.rope import RopeScaling
from tests.finetuning import CLASSIFY, QUANTIZE, prepare
from tests.helpers import assert_same_bits, our_logits, tensors, train, trained_config
from tests.models.test_families import TOKENS, assert_close, edit_config, loaded
from tests.peers import END, YARN, random_model, their_logits

UP = "model.layers.1.mlp.up_proj.weight"
CLASSIFIER = transformers.AutoModelForSequenceClassification


def set_weight(name, place, value):
    weights = load_file("hf/model.safetensors")
    weights[name][place] = value
    save_file(weights, "hf/model.safetensors", {"format": "pt"})


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def byte_tokenizer(folder, suffix=False, **settings):
    backend = ByteTokenizer().as_library().backend
    backend.add_special_tokens([END_OF_TEXT])
    if suffix:
        backend.post_processor = processors.TemplateProcessing(
            f"$A {END_OF_TEXT}", special_tokens=[(END_OF_TEXT, END)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, chat_template="{{ messages }}", **settings
    ).save_pretrained(folder)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("to", ["fleetx", "hf", "paddlenlp", "gguf", "pdparams", "gptc"])
def test_a_weight_that_is_not_finite_is_never_converted(to, value):
    random_model("gpt2")
    set_weight("transformer.h.1.mlp.c_fc.weight", (-1, -1), value)
    with pytest.raises(InputError, match=rf"transformer\.h\.1\.mlp\.c_fc\.weight\) holds {value}"):
        fleetx.convert("hf", "target", to, tokenizer="bytes")
    assert [path.name for path in Path().iterdir()] == ["hf"]


def test_a_weight_that_is_not_finite_is_never_loaded():
    random_model()
    set_weight(UP, (3, 5), np.nan)
    config = trained_config("hf", "Model.tokenizer=bytes")
    for load in (
        lambda: train("Model.pretrained=hf"),
        lambda: fleetx.load_model(config),
        lambda: fleetx.load_model(config, weight_type="int8"),
        lambda: fleetx.export(config),
    ):
        with pytest.raises(InputError, match=rf"{UP}\) holds nan"):
            load()


def test_only_inference_takes_an_untied_embedding_with_a_bad_row():
    expected = their_logits(random_model(), TOKENS)
    set_weight("model.embed_tokens.weight", ord("~"), np.nan)
    assert_close(our_logits("hf", TOKENS), expected)
    for load in (
        lambda: fleetx.convert("hf", "target", "fleetx"),
        lambda: fleetx.export(trained_config("hf", "Model.tokenizer=bytes")),
        lambda: train("Model.pretrained=hf"),
    ):
        with pytest.raises(InputError, match=r"embed_tokens\.weight\) holds nan"):
            load()


@pytest.mark.parametrize(
    ("to", "dtype", "largest"),
    [
        ("hf", "float16", 65504),
        ("hf", "bfloat16", torch.finfo(torch.bfloat16).max),
        ("gguf", "float16", 65504),
        ("gguf", "bfloat16", torch.finfo(torch.bfloat16).max),
        ("gguf", "q8_0", 127 * 65504),
    ],
)
def test_a_weight_beyond_the_dtype_is_refused(to, dtype, largest):
    random_model(hidden_size=32)
    set_weight(UP, (4, 5), -largest)
    fleetx.convert("hf", "fits", to, dtype=dtype, tokenizer="bytes")
    if to == "hf":
        assert loaded("fits").state_dict()[UP].min() == -largest
    else:
        (up,) = (x for x in gguf.GGUFReader("fits").tensors if x.name == "blk.1.ffn_up.weight")
        assert gguf.dequantize(up.data, up.tensor_type).min() == -largest
    set_weight(UP, (4, 5), -1.003 * largest)
    with pytest.raises(InputError, match=rf"up.*weight holds .* which {dtype} cannot store"):
        fleetx.convert("hf", "target", to, dtype=dtype, tokenizer="bytes")


def test_a_tied_head_is_compared_in_full(monkeypatch):
    monkeypatch.setattr(foreign, "_COMPARED_ROWS", 100)
    expected = their_logits(random_model(tie_word_embeddings=True), TOKENS)
    weights = load_file("hf/model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    save_file(weights, "hf/model.safetensors")
    assert_close(our_logits("hf", TOKENS), expected)
    set_weight("lm_head.weight", (-1, -1), 7)
    with pytest.raises(InputError, match="differs from the embedding"):
        our_logits("hf", TOKENS)


def assert_needs_the_flag(source, to, *causes, **options):
    with pytest.raises(InputError, match=".*".join([*causes, "--allow-differences"])):
        fleetx.convert(source, to, to, **options)
    assert not Path(to).exists()
    fleetx.convert(source, to, to, allow_differences=True, **options)
    assert Path(to).exists()


def test_all_that_a_format_would_lose_is_named_at_once(logged):
    prepare()
    train(*CLASSIFY, QUANTIZE, "Model.lead_in=true", "Engine.max_steps=2")
    fleetx.convert("out", "whole", "fleetx")
    Path("hf").rename("base")
    for to in ("hf", "paddlenlp", "pdparams"):
        assert_needs_the_flag("out", to, "quantization scales", "Model.lead_in")
    assert_needs_the_flag("out", "gptc", "quantization scales", "classifier's head")
    assert "as --allow-differences permits: the format gptc has no classifier" in logged.text


def test_gguf_takes_a_window_only_if_it_holds_the_whole_context():
    random_model("mistral", "wide", sliding_window=32)
    fleetx.convert("wide", "wide.gguf", "gguf", tokenizer="bytes")
    random_model("mistral", sliding_window=5)
    assert_needs_the_flag("hf", "gguf", "from 32 tokens to the window's 5", tokenizer="bytes")
    assert gguf.GGUFReader("gguf").fields["llama.context_length"].contents() == 5


def test_a_llama_that_transformers_would_not_load_is_refused():
    train("Model={architecture: llama, num_attention_heads: 5, head_dim: 8}", "Engine.max_steps=0")
    assert_needs_the_flag("out", "hf", "5 heads do not divide its width")
    with pytest.raises(Exception, match="not a multiple of the number of attention heads"):
        loaded("hf")


@pytest.mark.parametrize("to", ["hf", "paddlenlp"])
@pytest.mark.parametrize("pad", [None, END_OF_TEXT])
def test_a_language_model_does_not_get_its_end_token_as_padding(to, pad):
    random_model()
    byte_tokenizer("hf", pad_token=pad)
    fleetx.convert("hf", "target", to)
    assert config_of("target")["pad_token_id"] is config_of("hf")["pad_token_id"] is None


def test_a_classifier_keeps_the_end_token_that_it_classifies_by():
    peer = random_model(folder="source", task=CLASSIFIER)
    byte_tokenizer("source", suffix=True)
    fleetx.convert("source", "target", "hf")
    found = their_logits(CLASSIFIER.from_pretrained("target"), [*TOKENS, END])
    assert_close(found, their_logits(peer, [*TOKENS, END]))
    byte_tokenizer("source", suffix=True, pad_token=END_OF_TEXT)
    assert_needs_the_flag("source", "hf", "ends each text with its pad token")


def test_paddlenlp_is_refused_a_classifier_of_pairs():
    Path("rows.csv").write_text("a,b,label\ngood,fine,yes\nbad,poor,no\n")
    table = "{name: TableDataset, input_dir: rows.csv, text_field: a, text_pair_field: b}"
    train(f"Data.Train.dataset={table}", "Engine.max_steps=0")
    assert_needs_the_flag("out", "paddlenlp", "joins a pair of texts")


def test_a_classifier_of_several_labels_for_a_text_is_refused():
    random_model(task=CLASSIFIER, problem_type="multi_label_classification")
    with pytest.raises(InputError, match="problem_type 'multi_label_classification'"):
        fleetx.convert("hf", "target", "fleetx")


@pytest.mark.parametrize(
    ("kind", "formats", "settings"),
    [
        ("gpt2", ["paddlenlp", "fleetx"], {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0}),
        ("gpt2", [], {"resid_pdrop": 0.2, "embd_pdrop": 0.3}),
        ("qwen3_moe", ["fleetx"], {"attention_dropout": 0.3, "router_aux_loss_coef": 0.02}),
    ],
)
def test_dropout_and_the_balance_coefficient_survive_conversions(kind, formats, settings):
    random_model(kind, "source", **settings)
    for source, to in pairwise(["source", *formats, "hf"]):
        fleetx.convert(source, to, to)
    assert settings.items() <= config_of("hf").items()


def test_a_run_takes_the_dropout_that_it_leaves_unset_from_its_base():
    random_model("gpt2", resid_pdrop=0.2, embd_pdrop=0.3, attn_pdrop=0.4)
    with pytest.raises(InputError, match=r"one rate for both; set it as Model\.hidden_dropout"):
        train("Model.pretrained=hf")
    train("Model={pretrained: hf, hidden_dropout_prob: 0.5}", "Engine.max_steps=0")
    fleetx.convert("out", "exported", "hf")
    expected = {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.4}
    assert expected.items() <= config_of("exported").items()


def test_a_resumed_run_keeps_the_dropout_and_the_coefficient_that_it_began_with():
    random_model("mixtral")
    train("Model.pretrained=hf", "Engine.max_steps=2", out="whole")
    train("Model.pretrained=hf", "Engine.max_steps=1")
    edit_config(attention_dropout=0.5, router_aux_loss_coef=1.0, output_router_logits=True)
    train("Model.pretrained=hf", "Engine.max_steps=2")
    assert_same_bits(tensors(), tensors("whole"))


def test_gpt2s_other_names_for_its_sizes_count():
    random_model("gpt2")
    edit_config(num_attention_heads=2)
    peer = loaded("hf")
    assert peer.config.n_head == 2
    assert_close(our_logits("hf", TOKENS), their_logits(peer, TOKENS))


@pytest.mark.parametrize(
    ("scaling", "positions", "expected"),
    [
        (RopeScaling("yarn", 4, 32768), 32768, 131072),  # as Qwen2.5's card advises
        (RopeScaling("yarn", 4, 32768), 40960, 131072),  # Qwen3's
        (RopeScaling("linear", 4), 4096, 16384),
        (RopeScaling("llama3", 8, 8192), 8192, 65536),
        (RopeScaling("llama3", 32, 8192), 131072, 131072),  # Llama 3.2
    ],
)
def test_scaling_stretches_the_context(scaling, positions, expected):
    assert scaling.stretched(positions) == expected


def test_yarns_stretched_length_is_accepted_everywhere():
    peer = random_model(rope_scaling=YARN | {"original_max_position_embeddings": 32})
    greedy = "Generation={decode_strategy: greedy_search, max_dec_len: 5}"
    config, prompt = trained_config("hf", "Model.tokenizer=bytes", greedy), "To be, or not. " * 5
    expected = peer.generate(torch.tensor([[*prompt.encode()]]), max_new_tokens=5)[0, -5:].tolist()
    assert fleetx.generate(config, [prompt])[0].token_ids == expected
    with pytest.raises(InputError, match="128 positions"):
        fleetx.generate(config, [2 * prompt])
    fleetx.export(config)
    assert fleetx.infer(config, [prompt])[0].token_ids == expected
    train("Model.pretrained=hf", "Data.Train.dataset.max_seq_len=128", "Engine.max_steps=1")
    fleetx.convert("out", "model.gguf", "gguf")
    assert gguf.GGUFReader("model.gguf").fields["llama.context_length"].contents() == 128
