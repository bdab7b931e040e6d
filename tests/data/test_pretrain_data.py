"""From the Data section to batches."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from fleetx import InputError
from fleetx.cli import main
from fleetx.data.pretraining import token_files
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import context_of
from fleetx.objectives.pretrain import Pretrain
from tests.data_files import write_files, write_megatron, write_records
from tests.helpers import TEXT, small_config

DATASET = "Data.Train.dataset"


def samples(*overrides, split="train", **keys):
    overrides += tuple(f"{DATASET}.{key.rstrip('_')}={value}" for key, value in keys.items())
    return Pretrain(small_config(*overrides), Layout()).build_data(split)


def stream(data):
    return data.batch(range(len(data))).tokens.ravel().tolist()


def test_a_sample_is_a_window_that_overlaps_the_next_by_one():
    data = samples(shuffle=False)
    ids = [*TEXT.encode(), 256]
    assert len(data) == (len(ids) - 1) // 16
    batch = data.batch(range(2, 4))
    assert batch.tokens.ravel().tolist() == ids[32:64]
    assert batch.labels.ravel().tolist() == ids[33:65]


def test_shuffling_follows_the_seed():
    ordered, shuffled = stream(samples(shuffle=False)), stream(samples())
    assert sorted(ordered) == sorted(shuffled)
    assert ordered != shuffled != stream(samples("Global.seed=8"))


def test_a_split_is_by_documents_where_there_are_enough():
    lines = [json.dumps({"text": letter * (40 + 7 * i)}) for i, letter in enumerate("abcdefghij")]
    Path("a.jsonl").write_text("\n".join(lines))
    parts = [
        "".join(
            sorted(
                map(chr, set(stream(samples(split=s, input_dir="a.jsonl", split_="7,2,1"))) - {256})
            )
        )
        for s in ("train", "eval", "test")
    ]
    assert parts == ["abcdefg", "hi", "j"]


def test_too_few_documents_are_split_by_tokens():
    np.arange(200, dtype="<i4").tofile("a.bin")
    keys = {"input_dir": "a.bin", "split_": "[8, 2, 0]", "shuffle": False}
    assert stream(samples(**keys)) == list(range(144))
    assert stream(samples(split="eval", **keys)) == list(range(160, 192))
    assert samples(split="test", **keys) is None


def test_an_empty_split_is_named(logged):
    assert samples(split="test", split_="[969, 30, 1]") is None
    assert "the test split of text.txt has 5 tokens" in logged.text
    with pytest.raises(InputError, match=r"Data\.Test: the test split of text\.txt has 5 tokens"):
        samples("Data.Test.dataset.name=GPTDataset", split="test", split_="[969, 30, 1]")


def test_sources_are_blended_by_weight():
    Path("a.txt").write_text("a" * 100)
    np.full(5000, 200, "<i4").tofile("b.bin")
    data = samples(input_dir="[{path: a.txt, weight: 3}, {path: b.bin}]")
    firsts = data.batch(range(1000, 1400)).tokens[:, 0]
    assert ((firsts == ord("a")).sum(), (firsts == 200).sum()) == (300, 100)


def test_a_folder_of_token_files_is_one_stream():
    Path("shards").mkdir()
    for number, ids in enumerate(np.split(np.arange(100, dtype="<i4"), [10, 20, 21])):
        ids.tofile(f"shards/{number}.bin")
    Path("shards/input.txt").write_text("the source of the shards")
    assert stream(samples(input_dir="shards", shuffle=False)) == list(range(96))


@pytest.mark.parametrize("name", ["tokens", "tokens/p", "tokens/p_ids.npy", "tokens/p_idx.npz"])
def test_preprocessed_text_is_the_same_data(name):
    direct = samples()
    assert main(["preprocess", "text.txt", "--tokenizer=bytes", "--output=tokens/p"]) == 0
    assert samples(input_dir=name).identity() == direct.identity()
    assert stream(samples(input_dir=name)) == stream(direct)


def test_the_cache_is_used_until_the_text_changes(logged):
    path = Path("text.txt")
    path.write_text("q" * 99)
    first, stamp = stream(samples()), path.stat()
    assert stream(samples()) == first
    assert logged.text.count("tokenized") == 1
    path.write_text("r" * 99)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert set(stream(samples())) == {ord("r")}


def write_tokenizer(number):
    vocabulary = {"<|endoftext|>": 0, "word": number}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "word"}
    Path("t.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}))


def test_the_cache_is_used_until_the_tokenizer_changes():
    for number in (1, 2):
        write_tokenizer(number)
        assert set(stream(samples("Model.tokenizer=t.json"))) == {number}


def test_token_files_from_another_tokenizer_are_refused():
    write_tokenizer(1)
    Path("a.txt").write_text(TEXT)
    main(["preprocess", "a.txt", "--tokenizer=t.json", "--output=p"])
    with pytest.raises(
        InputError, match=r"made with the tokenizer t\.json, but the model has bytes"
    ):
        samples(input_dir="p")


def test_an_id_beyond_the_vocabulary_is_an_error_wherever_it_lies():
    ids = np.ones(1_000_000, "<i4")
    ids[5000] = 257
    ids.tofile("a.bin")
    with pytest.raises(InputError, match=r"a\.bin holds the token id 257"):
        samples(input_dir="a.bin")


def test_one_changed_token_anywhere_changes_the_identity(monkeypatch):
    ids = np.ones(3_000_000, "<u2")
    np.save("a.npy", ids)
    monkeypatch.setattr(token_files, "_SETTLED_SECONDS", -1)
    before, stamp = samples(input_dir="a.npy").identity(), Path("a.npy").stat()
    with monkeypatch.context() as patch:  # the second start takes the cache
        patch.delattr(token_files.TokenFile, "scan")
        assert samples(input_dir="a.npy").identity() == before
    ids[5000] = 2
    np.save("a.npy", ids)
    os.utime("a.npy", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = samples(input_dir="a.npy").identity()
    assert [key for key in before if before[key] != after[key]] == ["checksum"]


@pytest.mark.parametrize("name", ["m", "p"])
def test_documents_are_masked_at_the_borders_of_the_index(name, monkeypatch):
    sentences, borders = [[1] * 5, [2] * 4, [3] * 7, [4, 4, 256, 4], [5] * 13], [0, 2, 3, 4, 5]
    write_megatron(sentences, borders)
    np.save("p_ids.npy", np.concatenate(sentences))
    np.savez("p_idx.npz", lens=[len(x) for x in sentences], docs=borders)
    monkeypatch.setattr(token_files, "_BLOCK_IDS", 4)
    data = samples(input_dir=name, shuffle=False, mask_documents=True)
    positions = context_of(data.batch(range(2))).rotary_positions()
    assert positions.tolist() == [[*range(9), *range(7)], [*range(3), 0, *range(12)]]
    assert data.identity()["mask_documents"] is not True  # a run without them must not resume


def validate(*overrides, **keys):
    overrides += tuple(f"{DATASET}.{key}={value}" for key, value in keys.items())
    module = Pretrain(small_config(*overrides), Layout())
    return [module.build_data(split) for split in ("train", "eval")]


@pytest.mark.parametrize(
    ("trained", "validated"),
    [
        ("input_dir: in", "input_dir: in/a.txt"),
        ("input_dir: in", "input_dir: ./in/"),
        ("input_dir: null", "shuffle: false"),
        ("input_dir: in/*.txt", "input_dir: in/b*"),
        ("input_dir: in, split: [9, 1, 0]", "input_dir: link.txt, split: [9, 1, 0]"),
        ("input_dir: in, split: [9, 1, 0]", "input_dir: in/*.txt"),
        ("input_dir: in, split: [9, 1, 0]", "input_dir: in/*.txt, split: [1, 1, 0]"),
    ],
)
def test_validation_on_files_that_are_trained_on_is_refused(trained, validated):
    write_files({"in/a.txt": TEXT, "in/b.txt": TEXT[1:]})
    Path("link.txt").symlink_to("in/a.txt")
    with pytest.raises(InputError, match=r"train(ed on|ing)"):
        validate(f"{DATASET}={{{trained}}}", f"Data.Eval.dataset={{{validated}}}")


def test_an_evaluation_alone_does_not_fall_back_to_the_training_folder():
    write_files({"in/a.txt": TEXT})
    with pytest.raises(InputError, match=r"a\.txt, which is trained on"):
        samples("Data.Eval.dataset.shuffle=false", input_dir="in", split="eval")


def test_validation_documents_that_are_trained_on_are_counted(logged, monkeypatch):
    monkeypatch.setattr(token_files, "_BLOCK_IDS", 7)
    write_records("a.jsonl", [{"text": letter * 20} for letter in "abcdefgbhb"])
    write_records("b.csv", [{"text": letter * 20} for letter in "xcyz"])
    validate(input_dir="a.jsonl", split="[7, 3, 0]")
    assert "2 of the eval split's 3 documents are also trained on" in logged.text
    validate("Data.Eval.dataset.input_dir=b.csv", input_dir="a.jsonl")
    assert "1 of the eval split's 4 documents is also trained on" in logged.text
    validate(input_dir="b.csv", split="[1, 1, 0]")
    assert logged.text.count("also trained on") == 2


def test_the_builtin_corpus_has_prose_and_code_in_every_split():
    for split in ("train", "eval"):
        data = samples(split=split, input_dir="", split_="[9, 1, 0]", shuffle=False)
        text = bytes(token for token in stream(data) if token < 256).decode(errors="replace")
        assert "\ndef " in text
        assert "\n*****" in text  # a heading of the language reference
