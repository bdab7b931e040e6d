"""Round trips with PaddleNLP, and its Chinese tokenizer. `make test-paddlenlp` runs them."""

import math
from pathlib import Path

import numpy as np
import paddle
import pytest

import fleetx
from fleetx.data.tokenizers.loading import GPT2, load_tokenizer
from tests.helpers import code_in, column, our_logits, small_config, train, trained_config
from tests.parallel.jobs import Case, run_cases

pytestmark = pytest.mark.paddlenlp

TOKENS = b"\0To be, or not\xff"
CHINESE = "".join(
    f"今天是第{n}天，我们在北京学习 Paddle。\n明天去上海看朋友。\n" for n in range(40)
)


@pytest.fixture
def nlp():
    from paddlenlp import transformers

    return transformers


def their_logits(model, tokens):
    model.eval()
    return model(paddle.to_tensor([list(tokens)])).numpy()[0]


def test_a_model_trained_at_mp2_loads_in_paddlenlp(nlp):
    run_cases(2, [Case("out", ["Distributed.mp_degree=2"])])
    for qkv in ("fused", "unfused"):
        fleetx.convert("out", qkv, "paddlenlp", qkv=qkv)
        model = nlp.GPTForCausalLM.from_pretrained(f"./{qkv}")
        assert model.config.fuse_attention_qkv == (qkv == "fused")
        expected = our_logits("out", TOKENS)
        np.testing.assert_allclose(their_logits(model, TOKENS), expected, atol=1e-4, rtol=0)
    assert nlp.GPTTokenizer.from_pretrained("./fused")("a é")["input_ids"] == list("a é".encode())


@pytest.mark.parametrize("stored_fused", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"safe_serialization": True}, {"max_shard_size": "20KB"}], ids=str
)
def test_a_model_saved_by_paddlenlp_loads_here(nlp, stored_fused, options):
    paddle.seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 257, "intermediate_size": 40, "max_position_embeddings": 16}
    model = nlp.GPTForCausalLM(nlp.GPTConfig(**sizes, fuse_attention_qkv=stored_fused))
    for parameter in model.parameters():
        parameter.set_value(parameter + 0.3 * paddle.randn(parameter.shape))
    model.save_pretrained("saved", **options)
    for fused in (True, False):
        found = our_logits("saved", TOKENS, f"Model.fuse_attn_qkv={fused}")
        np.testing.assert_allclose(found, their_logits(model, TOKENS), atol=1e-4, rtol=0)


LLAMAS = [
    ("llama", ""),
    ("llama", "tie_word_embeddings: true, rope_theta: 50"),
    ("llama", "rope_scaling: {type: linear, factor: 3}"),
    ("llama", "rope_scaling: {type: llama3, factor: 4, original_max_position_embeddings: 8}"),
    ("qwen2", "rope_theta: 50"),
    ("qwen2", "tie_word_embeddings: true"),
]


@pytest.mark.parametrize(("kind", "options"), LLAMAS)
@pytest.mark.parametrize("qkv", ["fused", "unfused"])
def test_llama_and_qwen2_go_to_paddlenlp_and_come_back(nlp, kind, options, qkv):
    train(f"Model={{architecture: {kind}, num_key_value_heads: 2, {options}}}")
    expected = our_logits("out", TOKENS)
    fleetx.convert("out", "ours", "paddlenlp", qkv=qkv)
    model = getattr(nlp, f"{kind.title()}ForCausalLM").from_pretrained("./ours")
    model.eval()
    found = model(paddle.to_tensor([list(TOKENS)]), return_dict=True).logits.numpy()[0]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    assert nlp.AutoTokenizer.from_pretrained("./ours")("a é")["input_ids"] == list("a é".encode())
    model.save_pretrained("theirs", safe_serialization=qkv == "fused")
    np.testing.assert_allclose(our_logits("theirs", TOKENS), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["Llama", "Qwen2"])
def test_a_fused_gate_saved_by_paddlenlp_loads_here(nlp, kind):
    paddle.seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 257, "intermediate_size": 40, "num_key_value_heads": 2}
    config = getattr(nlp, f"{kind}Config")(**sizes, fuse_attention_ffn=True)
    model = getattr(nlp, f"{kind}ForCausalLM")(config)
    for parameter in model.parameters():
        parameter.set_value(parameter + 0.3 * paddle.randn(parameter.shape))
    model.save_pretrained("saved")
    model.eval()
    expected = model(paddle.to_tensor([list(TOKENS)]), return_dict=True).logits.numpy()[0]
    np.testing.assert_allclose(our_logits("saved", TOKENS), expected, atol=1e-4, rtol=0)


def test_a_classifier_loads_in_paddlenlp(nlp):
    Path("rows.csv").write_text("text,label\ngood,yes\nbad,no\n")
    run = ["Data.Train.dataset={name: TableDataset, input_dir: rows.csv}"]
    train(*run)
    fleetx.convert("out", "saved", "paddlenlp")
    fleetx.export(small_config(*run))
    (ours,) = fleetx.infer(small_config(*run), ["good"])
    model = nlp.GPTForSequenceClassification.from_pretrained("./saved")
    theirs = paddle.nn.functional.softmax(paddle.to_tensor(their_logits(model, b"good"))).tolist()
    assert ours.probabilities == pytest.approx({"no": theirs[0], "yes": theirs[1]}, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_cards_snippet_loads_the_export(nlp, kind, monkeypatch):
    train(f"Model.architecture={kind}", "Engine.max_steps=1")
    fleetx.convert("out", "saved", "paddlenlp")
    monkeypatch.chdir("saved")
    (code,) = code_in(Path("README.md").absolute(), "python")
    exec(code, loaded := {})
    assert loaded["tokenizer"]("a é")["input_ids"] == list("a é".encode())
    assert loaded["model"].config.hidden_size == 32


def test_gpt2s_tokenizer_is_written_for_paddlenlp(nlp):
    Path("saved").mkdir()
    for name, content in load_tokenizer(GPT2).exported("paddlenlp", "gpt2").items():
        Path("saved", name).write_bytes(content)
    text = "Hello, naïve world! 你好"
    theirs = nlp.GPTTokenizer.from_pretrained("./saved")(text)["input_ids"]
    assert theirs == load_tokenizer(GPT2).encode([text])[0].tolist()


@pytest.fixture
def chinese(nlp):
    """A small tokenizer of CPM's kind."""
    import jieba
    import sentencepiece

    spaced = str.maketrans(" \n", "\u2582\u2583")
    lines = CHINESE.splitlines(keepends=True)
    Path("cpm").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(x.translate(spaced) for x in jieba.cut(y)) for y in lines),
        model_prefix="cpm/sentencepiece",
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        user_defined_symbols=["<eod>", "<bod>"],
        minloglevel=2,
    )
    Path("text.txt").write_text(CHINESE, "utf-8")
    return nlp.GPTChineseTokenizer.from_pretrained("./cpm")


def test_gpt_cn_trains_generates_and_evaluates(nlp, chinese):
    ours, text = load_tokenizer("cpm"), "我们在北京学习 Paddle。\n明天"
    assert ours.encode([text])[0].tolist() == chinese(text)["input_ids"]
    assert ours.decode(chinese(text)["input_ids"]) == text
    assert ours.end_of_text == chinese.eos_token_id

    train("Model={name: GPT-cn, tokenizer: cpm}", "Engine.max_steps=120")
    assert column("loss")[0] == pytest.approx(math.log(chinese.vocab_size), abs=0.5)
    Path("cpm").rename("gone")  # the checkpoint has its own copy
    (completion,) = fleetx.generate(
        trained_config("out", "Generation={top_k: 1, max_dec_len: 9}"), ["我们在北京"]
    )
    assert completion.text.startswith("学习")
    scores = fleetx.evaluate(
        trained_config("out", "Offline_Eval={eval_path: text.txt, detokenize: no}")
    )
    assert scores["tokens"] == len(chinese(CHINESE)["input_ids"])
    assert scores["ppl"] < 3

    fleetx.convert("out", "theirs", "paddlenlp")
    assert nlp.GPTChineseTokenizer.from_pretrained("./theirs")(text) == chinese(text)


def test_gpt_cn_asks_paddlenlp_for_its_tokenizer_by_name(nlp, chinese, monkeypatch):
    known = {"gpt-cpm-large-cn": chinese}  # in place of its download
    monkeypatch.setattr(nlp.GPTChineseTokenizer, "from_pretrained", known.__getitem__)
    fleetx.train(small_config("Model={name: GPT-cn, tokenizer: }"))
    assert f"vocab_size: {chinese.vocab_size}" in Path("out/config.yaml").read_text()
