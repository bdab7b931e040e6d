"""Small tokenizers of the kinds that published models have, trained on a few lines."""

import io
import json
from functools import cache
from pathlib import Path

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from fleetx.data.tokenizers.pipelines import QWEN2_WORDS, split_then_bytes
from tests.helpers import TEXT

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
LINES = [
    *TEXT.splitlines(),
    *["the cat sat on the mat, it's  2 o'clock", "今天天气很好我们去北京"] * 30,
]


def sentencepiece_like():
    """As Llama 2's: BOS, a space put before each text, and bytes for unknown characters."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(LINES, trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *learnt["vocab"]]
    vocabulary, merges = {x: n for n, x in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(tokens[:3])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    backend.decoder = decoders.Sequence(list(steps))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def spacing_only_the_start():
    """As Mistral's, which puts no space after a special token."""
    backend = sentencepiece_like()
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return backend


def byte_level(splitter=None):
    """As Qwen's, or with another pre-tokenizer."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        splitter or split_then_bytes(QWEN2_WORDS),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(LINES, trainer)
    return backend


def save(backend, folder="hf", **settings):
    """Returns the number of tokens."""
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    has_bos = backend.token_to_id("<s>") is not None
    roles = {"bos_token": "<s>", "unk_token": "<unk>"} if has_bos else {}
    roles |= {"eos_token": "</s>" if has_bos else "<|endoftext|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **settings}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return backend.get_vocab_size()


ERNIE_PIECES = {
    "add_dummy_prefix": False,
    "user_defined_symbols": (
        *"0123456789",
        "<|end_of_sentence|>",
        "<|begin_of_sentence|>",
        "<mask:1>",
    ),
}


@cache
def _trained_pieces(**options):
    from sentencepiece import SentencePieceTrainer

    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options = usual | {"remove_extra_whitespaces": False} | options
    SentencePieceTrainer.train(
        sentence_iterator=iter([*LINES, *["the        cat    sat"] * 30]),
        model_writer=(model := io.BytesIO()),
        vocab_size=400 if options["byte_fallback"] else 140,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **{key: list(x) if isinstance(x, tuple) else x for key, x in options.items()},
    )
    return model.getvalue()


def save_pieces(options, **settings):
    """A tokenizer.model in the folder `hf`: as Llama 2's, but for these options of the trainer."""
    Path("hf").mkdir(exist_ok=True)
    Path("hf/tokenizer.model").write_bytes(_trained_pieces(**options))
    Path("hf/tokenizer_config.json").write_text(json.dumps(settings))


def save_ernie(**settings):
    """Files of the kinds that ERNIE 4.5 is published with. Returns the number of tokens."""
    from sentencepiece import SentencePieceProcessor

    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    roles |= {"cls_token": "<|begin_of_sentence|>", "sep_token": "<|end_of_sentence|>"}
    code = {"AutoTokenizer": ["tokenization_ernie4_5.Ernie4_5_Tokenizer", None]}
    settings |= {"tokenizer_class": "Ernie4_5_Tokenizer", "auto_map": code}
    save_pieces(ERNIE_PIECES, **roles, **settings, additional_special_tokens=None)
    size = len(SentencePieceProcessor(model_file="hf/tokenizer.model"))
    added = {"<|LOC_0|>": size, "<|LOC_1|>": size + 1}
    Path("hf/added_tokens.json").write_text(json.dumps(added))
    listed = {"additional_special_tokens": [*added]}
    Path("hf/special_tokens_map.json").write_text(json.dumps(roles | listed))
    return size + 2


def ascii_model_with(backend, kind="llama", **options):
    """A random model that writes only ASCII, since peers garble or hold back half a character."""
    peer = model_with(backend, kind, **options)
    odd = [n for n in range(backend.get_vocab_size()) if not backend.decode([n]).isascii()]
    peer.lm_head.weight.data[odd] = 0
    peer.save_pretrained("hf")


def model_with(backend, kind="llama", settings=(), **options):
    """Saves both in the folder `hf`."""
    from tests.peers import random_model

    size, end = save(backend, **dict(settings)), backend.token_to_id("</s>") or 0
    return random_model(
        kind, **{"vocab_size": size, "bos_token_id": None, "eos_token_id": end} | options
    )
