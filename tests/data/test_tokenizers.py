"""Tokenizers are taken whole: the ids of transformers, and all that travels with them."""

import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors, trainers

import fleetx
from fleetx import InputError
from fleetx.common.text import BLOCK_CHARACTERS
from fleetx.data.pretraining import documents, preprocess
from fleetx.data.pretraining.token_files import open_token_file
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.gguf_vocabulary import RULES
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE, QWEN2_WORDS, split_then_bytes
from fleetx.inference.completions import Completer
from fleetx.inference.draws import reference_draws
from tests import tokenizer_kinds as kinds
from tests.helpers import (
    assert_same_bits,
    column,
    ids_of,
    rewrite_manifest,
    small_config,
    tensors,
    train,
    trained_config,
)
from tests.peers import random_model

TEXTS = ["the cat sat", " it's  12345,\n\tcafé 中文", "a<|sep|>b</s> c<|endoftext|>d", "x  1", ""]
GREEDY = "Generation={decode_strategy: greedy_search, max_dec_len: 8}"
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])


def assert_ids_of_transformers(location, loader=transformers.AutoTokenizer):
    ours, theirs = load_tokenizer(location), loader.from_pretrained(location)
    found = [ours.with_prefix(ids).tolist() for ids in ours.encode(TEXTS)]
    assert found == theirs(TEXTS)["input_ids"]
    assert [ours.decode(ids) for ids in found] == [theirs.decode(ids) for ids in found]
    assert (ours.end_of_text, ours.vocab_size) == (theirs.eos_token_id, len(theirs))


def write_json(path, body):
    Path(path).write_text(json.dumps(body))


@pytest.mark.parametrize(
    ("make", "kind", "settings"),
    [
        (kinds.sentencepiece_like, "llama", {}),
        (kinds.sentencepiece_like, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (kinds.sentencepiece_like, "llama", {"add_bos_token": False, "sep_token": "<|sep|>"}),
        (kinds.byte_level, "qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
        (kinds.byte_level, "qwen3", {"additional_special_tokens": ["<|sep|>"]}),
        (lambda: kinds.byte_level(DIGITS), "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        (kinds.byte_level, "llama", {"split_special_tokens": True, "pad_token": None}),
    ],
)
def test_tokenizer_json_is_used_and_exported_as_it_is_written(make, kind, settings):
    kinds.model_with(make(), kind, settings, vocab_size=400)
    assert_ids_of_transformers("hf", transformers.PreTrainedTokenizerFast)
    fleetx.convert("hf", "ours", "fleetx")
    fleetx.convert("ours", "back", "hf")
    assert_ids_of_transformers("back")
    first, last = (json.loads(Path(x, "tokenizer.json").read_text()) for x in ("hf", "back"))
    assert first | {"added_tokens": []} == last | {"added_tokens": []}
    assert transformers.AutoTokenizer.from_pretrained("back").pad_token is None


def test_an_export_has_the_settings_that_transformers_4_needs():
    kinds.model_with(kinds.byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)))
    kinds.save(load_tokenizer("hf").backend, extra_special_tokens=["<|endoftext|>"])
    fleetx.convert("hf", "back", "hf")
    settings = json.loads(Path("back/tokenizer_config.json").read_text())
    assert settings["add_prefix_space"] and "extra_special_tokens" not in settings
    assert settings["additional_special_tokens"] == ["<|endoftext|>"]
    assert_ids_of_transformers("back")


def changed(backend, **parts):
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def with_stripping_token():
    (backend := kinds.byte_level()).add_special_tokens([AddedToken("<|sep|>", rstrip=True)])
    return backend


@pytest.mark.parametrize("rule", ["qwen2", "qwen35"])
def test_an_export_differs_where_autotokenizer_would_split_by_qwen3_5s_rules(rule):
    backend = kinds.byte_level(RULES[rule].splitter)
    backend.train_from_iterator([PROBE], trainers.BpeTrainer(show_progress=False))
    backend.add_special_tokens(["<|endoftext|>"])
    kinds.save(backend)
    transformers.AutoConfig.for_model("qwen3_5_moe_text").save_pretrained("hf")
    ours, theirs = load_tokenizer("hf"), transformers.AutoTokenizer.from_pretrained("./hf")
    is_same = theirs(PROBE).input_ids == ours.encode([PROBE])[0].tolist()
    assert is_same == (rule == "qwen35")
    assert is_same != any(ours.export_differences("hf", "qwen3_5_moe_text"))


TWO_STARTS = processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)])
TWO_DIGITS = split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,2}|"))


@pytest.mark.parametrize(
    ("make", "to", "message"),
    [
        (lambda: kinds.byte_level(DIGITS), "hf", "AutoTokenizer splits text by Qwen's rules"),
        (kinds.sentencepiece_like, "paddlenlp", "PaddleNLP splits text by Qwen's rules"),
        (lambda: kinds.byte_level(TWO_DIGITS), "gguf", "no rule that splits text"),
        (lambda: changed(kinds.byte_level(), normalizer=normalizers.NFKC()), "gguf", "no rule"),
        (lambda: kinds.byte_level(RULES["tekken"].splitter), "gguf", "at combining marks"),
        (kinds.spacing_only_the_start, "gguf", "the spaces after special tokens"),
        (with_stripping_token, "gguf", "the text beside '<.sep.>'"),
        (lambda: changed(kinds.sentencepiece_like(), post_processor=TWO_STARTS), "gguf", "has 2"),
    ],
)
def test_a_conversion_that_would_change_the_ids_is_refused_unless_allowed(make, to, message):
    kinds.model_with(make(), "qwen2")
    with pytest.raises(InputError, match=message):
        fleetx.convert("hf", "written", to)
    fleetx.convert("hf", "written", to, allow_differences=True)
    assert Path("written").exists()


def test_gguf_takes_three_end_tokens():
    kinds.model_with(kinds.sentencepiece_like(), eos_token_id=[2, 1, 0])
    fleetx.convert("hf", "three.gguf", "gguf")
    write_json("hf/generation_config.json", {"eos_token_id": [2, 1, 0, 13]})
    with pytest.raises(InputError, match="might not stop at '<0x0A>'"):
        fleetx.convert("hf", "four.gguf", "gguf")


@pytest.mark.parametrize(("ignores_merges", "rule"), [(True, "llama-bpe"), (False, "dbrx")])
def test_gguf_takes_a_word_that_no_merge_makes_as_the_tokenizer_does(ignores_merges, rule):
    splitter = split_then_bytes(QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
    definition = json.loads(kinds.byte_level(splitter).to_str())
    definition["model"]["merges"].pop()
    definition["model"]["ignore_merges"] = ignores_merges
    kinds.model_with(Tokenizer.from_str(json.dumps(definition)))
    fleetx.convert("hf", "model.gguf", "gguf")
    assert gguf.GGUFReader("model.gguf").fields["tokenizer.ggml.pre"].contents() == rule


def test_a_character_cut_short_costs_no_whole_one():
    kinds.save(kinds.sentencepiece_like())
    (ids,) = (tokenizer := load_tokenizer("hf")).encode(["潮風雲"])
    assert tokenizer.decode(ids[:-2].tolist()) == "潮風\ufffd"


def test_qwens_vocab_json_is_split_by_qwens_rules():
    Path("hf").mkdir()
    kinds.byte_level().model.save("hf")
    write_json("hf/tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    assert_ids_of_transformers("hf")


@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_added_beside_vocab_json_count(listed_in):
    Path("hf").mkdir()
    (backend := kinds.byte_level(pre_tokenizers.ByteLevel(False))).model.save("hf")
    added = {"<|sep|>": (size := backend.get_vocab_size()), "<|end|>": size + 1}
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
    roles = {"eos_token": {"content": "<|end|>"}, "bos_token": "<|endoftext|>"}
    if listed_in == "added_tokens.json":
        write_json("hf/added_tokens.json", added)
        write_json("hf/special_tokens_map.json", roles)
    else:
        settings |= roles | {"eos_token": "<|end|>"}
        settings["added_tokens_decoder"] = {n: {"content": x} for x, n in added.items()}
    write_json("hf/tokenizer_config.json", settings)
    assert_ids_of_transformers("hf")
    assert load_tokenizer("hf").end_ids == (size + 1,)


@pytest.mark.parametrize("added", [{"999": {"content": "<x>"}}, {"x": {}}, [1], {"5": 7}])
def test_added_tokens_that_cannot_be_are_refused(added):
    kinds.save(kinds.byte_level(), added_tokens_decoder=added)
    with pytest.raises(InputError, match=r"should have the id 999|are not valid"):
        load_tokenizer("hf")


def test_smollm2_instruct_splits_digits_and_has_one_end_token_by_name_and_from_a_copy():
    name, loader = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.PreTrainedTokenizerFast
    loader.from_pretrained(name).save_pretrained("copy")
    for location in (name, "copy"):
        assert_ids_of_transformers(location, loader)
        words = load_tokenizer(location).backend.encode("Steps:\n\n1.").tokens
        assert words == ["Steps", ":", "ĊĊ", "1", "."]
        assert load_tokenizer(location).end_ids == (2,)
        assert "<|im_start|>" in load_tokenizer(location).settings["chat_template"]


@pytest.mark.parametrize("beams", [1, 3])
def test_prompts_get_bos_and_every_end_token_ends_a_sequence(beams):
    peer, prompt = kinds.model_with(kinds.sentencepiece_like()), "the cat sat"
    ids = transformers.AutoTokenizer.from_pretrained("hf")(prompt, return_tensors="pt").input_ids

    def theirs(**options):
        return peer.generate(ids, max_new_tokens=8, num_beams=beams, **options)[
            0, ids.shape[1] :
        ].tolist()

    config = trained_config(
        "hf", GREEDY if beams == 1 else f"Generation={{num_beams: {beams}, max_dec_len: 8}}"
    )
    free = theirs()
    assert fleetx.generate(config, [prompt])[0].token_ids == free
    write_json("hf/generation_config.json", {"eos_token_id": (ends := [2, free[3]])})
    assert fleetx.generate(config, [prompt])[0].token_ids == theirs(eos_token_id=ends) != free


def test_special_tokens_templates_and_generation_settings_survive_training():
    settings = {"pad_token": "<unk>", "model_max_length": 77, "padding_side": "left"}
    kinds.model_with(kinds.sentencepiece_like(), settings=settings)
    Path("hf/chat_template.jinja").write_text(kinds.TEMPLATE)
    write_json(
        "hf/generation_config.json",
        generation := {"eos_token_id": [2, 9], "top_k": 7, "do_sample": True},
    )
    train("Model.pretrained=hf")
    fleetx.convert("out", "back", "hf")
    first, last = map(transformers.AutoTokenizer.from_pretrained, ("hf", "back"))
    for name in ("special_tokens_map", "chat_template", "model_max_length", "padding_side"):
        assert getattr(last, name) == getattr(first, name), name
    assert json.loads(Path("back/generation_config.json").read_text()) == generation
    config = transformers.AutoConfig.from_pretrained("back")
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, [2, 9], 0)


def test_scores_start_from_bos_and_a_last_word_has_its_own_tokens():
    peer, text = kinds.model_with(kinds.sentencepiece_like()), "the cat sat on the mat"
    ids = transformers.AutoTokenizer.from_pretrained("hf")(text, return_tensors="pt").input_ids
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(
            peer(ids).logits[0, :-1], ids[0, 1:], reduction="none"
        )
    Path("a.txt").write_text(text)
    found = fleetx.evaluate(trained_config("hf", "Offline_Eval={eval_path: a.txt, detokenize: no}"))
    assert found["ppl"] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    write_json("a.jsonl", {"text": text})
    found = fleetx.evaluate(
        trained_config("hf", "Offline_Eval={eval_path: a.jsonl, cloze_eval: true}")
    )
    count = len(load_tokenizer("hf").encode(["mat"])[0])
    assert found["ppl"] == pytest.approx(losses[-count:].sum().exp().item(), rel=1e-4)


CLASSIFY = ["Data.Train.dataset={name: TableDataset, input_dir: rows.csv}", "Model.pretrained=hf"]
ROWS = ["good film", "bad", "the cat sat on the mat", "dull cat", "fine"]


@pytest.mark.parametrize("make", [kinds.sentencepiece_like, kinds.byte_level])
def test_a_converted_classifier_runs_in_batches_in_a_pipeline(make):
    kinds.model_with(make())
    Path("rows.csv").write_text(
        "text,label\n" + "".join(f"{x},{'ab'[n % 2]}\n" for n, x in enumerate(ROWS))
    )
    train(*CLASSIFY)
    fleetx.convert("out", "back", "hf")
    fleetx.export(config := small_config(*CLASSIFY))
    theirs = transformers.pipeline("text-classification", "./back")(ROWS, batch_size=4)
    for ours, expected in zip(fleetx.infer(config, ROWS), theirs, strict=True):
        assert ours.probabilities[expected["label"]] == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.parametrize("pad", [0, 2], ids=["another token", "the end token"])
def test_a_classifier_whose_texts_end_with_its_pad_token_reads_the_token_before(pad):
    backend, specials = kinds.sentencepiece_like(), [("<s>", 1), ("</s>", 2)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    task = transformers.AutoModelForSequenceClassification
    peer = kinds.model_with(backend, task=task, pad_token_id=pad)
    with torch.no_grad():
        logits = torch.cat([peer(torch.tensor([backend.encode(x).ids])).logits for x in ROWS[:4]])
    labels = [peer.config.id2label[n] for n in (0, 1, 1, 0)]
    rows = (f"{text},{label}\n" for text, label in zip(ROWS, labels, strict=False))
    Path("rows.csv").write_text("text,label\n" + "".join(rows))
    train(*CLASSIFY, "Engine.max_steps=1", f"Model.labels={[*peer.config.id2label.values()]}")
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 1, 0]))
    assert column("loss") == [pytest.approx(expected.item(), abs=1e-4)]
    stored = load_tokenizer(str(next(Path("out").rglob("tokenizer.json"))))
    assert (stored.prefix, stored.suffix) == ((1,), () if pad == 2 else (2,))


def test_a_head_whose_labels_are_in_another_order_is_kept():
    task, labels = transformers.AutoModelForSequenceClassification, ["c", "A", "b"]
    peer = random_model("qwen2", task=task, id2label=dict(enumerate(labels)))
    with torch.no_grad():
        logits = torch.cat([peer(torch.tensor([list(x.encode())])).logits for x in ROWS[:4]])
    targets = [0, 1, 2, 0]
    rows = (f"{text},{labels[n].lower()}\n" for text, n in zip(ROWS, targets, strict=False))
    Path("rows.csv").write_text("text,label\n" + "".join(rows))
    train(*CLASSIFY, "Engine.max_steps=1")
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(targets))
    assert column("loss") == [pytest.approx(expected.item(), abs=1e-4)]


@pytest.mark.parametrize("language", ["English", "unspaced Chinese"])
def test_a_long_text_has_the_ids_of_the_whole_under_a_tokenizer_that_marks_its_start(
    language, monkeypatch
):
    backend, chance = kinds.sentencepiece_like(), random.Random(0)
    words = (
        ["the ", "cat ", "sat, ", "12\n"]
        if language == "English"
        else ["今天", "很好", "北京", "字"]
    )
    if language != "English":
        backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace()
    kinds.save(backend)
    text = "".join(chance.choices(words, k=BLOCK_CHARACTERS * 2)).strip()
    Path("long.txt").write_text(text, "utf-8")
    monkeypatch.setattr(documents, "_MAX_UNBROKEN", 2 * BLOCK_CHARACTERS)
    preprocess.preprocess_files([Path("long.txt")] * 2, GUESSED, load_tokenizer("hf"), Path("t"))
    assert ids_of(open_token_file(Path("t_ids.npy"))) == [*backend.encode(text).ids, 2] * 2


def test_streamed_text_only_grows_under_byte_fallback():
    kinds.save(kinds.sentencepiece_like())
    tokenizer, shown = load_tokenizer("hf"), []
    script = iter([*tokenizer.encode(["the中文好!"])[0], 2])

    class Scripted:
        border = None

        def start(self, *_, **__):
            self.token = next(script)

        advance = start

        def logits(self):
            return np.eye(tokenizer.vocab_size, dtype=np.float32)[[self.token]]

        def draw(self, draws):
            return reference_draws(self.logits(), draws, tokenizer.vocab_size)

    config = trained_config("hf", GREEDY, "Generation.max_dec_len=30").generation
    completer = Completer.of([""], ChatTemplate(tokenizer), 99, config, 0)
    (done,) = completer.complete(Scripted(), range(1), lambda _, text: shown.append(text))
    assert done.text.strip() == shown[-1].strip() == "the中文好!"
    assert all(map(str.startswith, shown[1:], shown))


def test_a_run_keeps_its_tokenizer_when_the_source_changes():
    kinds.save(kinds.byte_level())
    train("Model.tokenizer=hf", out="whole")
    train("Model.tokenizer=hf", "Engine.max_steps=3")
    kinds.save(kinds.sentencepiece_like())
    train("Model.tokenizer=hf")
    assert_same_bits(tensors(), tensors("whole"))


def test_a_run_that_began_without_bos_resumes_and_generates_without_it():
    (backend := kinds.sentencepiece_like()).post_processor = None
    kinds.save(backend)
    train("Model.tokenizer=hf", "Engine.max_steps=9", out="whole")
    train("Model.tokenizer=hf", "Engine.max_steps=3")
    # As the first release stored a tokenizer that has BOS.
    folder = Path("out/checkpoints/step_00000003")
    for place in ("hf", folder):
        kinds.sentencepiece_like().save(f"{place}/tokenizer.json")
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    rewrite_manifest(folder, "tokenizer.json", "tokenizer_config.json")
    assert (load_tokenizer("hf").prefix, load_tokenizer(str(folder)).prefix) == ((1,), ())
    for steps in (6, 9):
        train("Model.tokenizer=hf", f"Engine.max_steps={steps}")
    assert_same_bits(tensors(), tensors("whole"))


def test_an_image_token_for_which_the_model_has_no_row_is_left_out(logged):
    size, named = (backend := kinds.sentencepiece_like()).get_vocab_size(), {"image_token": "<img>"}
    backend.add_special_tokens(["<img>"])
    kinds.model_with(backend, settings=named | {"extra_special_tokens": named}, vocab_size=size)
    train("Model.pretrained=hf", "Engine.max_steps=1")
    assert "<img> is left out" in logged.text
    fleetx.convert("out", "back", "hf")
    assert len(transformers.AutoTokenizer.from_pretrained("back")) == size


def test_a_vision_checkpoints_end_tokens_are_its_text_models():
    kinds.save(kinds.sentencepiece_like())
    write_json("hf/config.json", {"text_config": {"eos_token_id": [2, 9]}})
    assert load_tokenizer("hf").end_ids == (2, 9)


@pytest.mark.parametrize("ends", ["2", [2, 3.0]])
def test_an_end_token_that_is_no_id_is_refused(ends):
    kinds.model_with(kinds.byte_level())
    write_json("hf/generation_config.json", {"eos_token_id": ends})
    with pytest.raises(InputError, match=r"eos_token_id has ('2'|3\.0), which is no token id"):
        load_tokenizer("hf")
