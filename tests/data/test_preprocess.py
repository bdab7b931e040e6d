import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.common import text as text_files
from fleetx.data.pretraining import preprocess
from fleetx.data.pretraining.preprocess import preprocess_files
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.library import ByteTokenizer, LibraryTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from tests.helpers import TEXT, environment, run_command

WORDS = "héllo 世界 🙂\n\nsecond  line\n"


def tokenize(name, content, tokenizer=None):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    (counts,) = preprocess_files([Path(name)], GUESSED, tokenizer or ByteTokenizer(), Path("out/p"))
    return np.load("out/p_ids.npy").tolist(), counts


def trained_backend(pre_tokenizer):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False)
    backend.train_from_iterator([TEXT, WORDS * 9, "it's a--b \n\n  \t"], trainer)
    return backend


BACKENDS = [
    trained_backend(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)),
    trained_backend(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)),
    trained_backend(tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")),
]


def test_files_have_paddlefleetxs_layout():
    lines = ['{"text": "ab"}', "", '{"text": ""}', '{"id": 1, "text": "c"}', '{"text": " "}']
    ids, counts = tokenize("a.jsonl", "\n".join(lines))
    assert ids == [97, 98, 256, 99, 256]
    assert str(counts) == "2 documents, 5 tokens, 3 empty skipped"
    index = np.load("out/p_idx.npz")
    assert (index["lens"].tolist(), index["docs"].tolist()) == ([3, 2], [0, 1, 2])
    assert (np.load("out/p_ids.npy").dtype, index["lens"].dtype) == (np.uint16, np.int32)
    assert index["docs"].dtype == np.int64


def test_a_large_vocabulary_is_stored_as_int32():
    model = tokenizers.models.WordLevel({"a": 50256, "b": 70000, "</s>": 1}, unk_token="a")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save("tokenizer.json")
    assert tokenize("a.txt", "a b", load_tokenizer("tokenizer.json"))[0] == [50256, 70000, 1]
    assert np.load("out/p_ids.npy").dtype == np.int32


def test_a_document_beyond_int32_takes_several_entries(monkeypatch):
    monkeypatch.setattr(preprocess, "_LONGEST_ENTRY", 4)
    tokenize("a.txt", "123456789")
    index = np.load("out/p_idx.npz")
    assert (index["lens"].tolist(), index["docs"].tolist()) == ([4, 4, 2], [0, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("zipped", [False, True])
def test_however_a_file_was_saved_it_gives_the_same_ids(encoding, ending, zipped):
    line = json.dumps({"text": WORDS}, ensure_ascii=False) + "\n"
    for name, content in (("a b é.txt", WORDS), ("a.JSONL", line)):
        data = content.replace("\n", ending).encode(encoding)
        ids, _ = tokenize(name + ".gz" * zipped, gzip.compress(data) if zipped else data)
        assert ids == [*WORDS.encode(), 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 300000 + b"caf\xe9\n", "a.txt:300001: a byte is not valid UTF-8"),
        ("a.txt", b"one\ntwo \0 binary", "a.txt:2: holds a zero byte"),
        ("a.txt", b" \n", "no text was found in a.txt"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-30], "damaged or cut short"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'a.jsonl:2: no field "text" among body'),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl:3: invalid JSON"),
        ("a.jsonl", b'{"text": 5}', "a.jsonl:1: the field"),
        ("a.jsonl", b'["text"]', "a.jsonl: row 1 is no JSON object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a character"),
    ],
    ids=range(9),
)
def test_bad_input_is_named_and_earlier_output_stays(name, content, message):
    before, _ = tokenize("good.txt", "good")
    with pytest.raises(InputError, match=message):
        tokenize(name, content)
    assert np.load("out/p_ids.npy").tolist() == before
    assert sorted(path.name for path in Path("out").iterdir()) == ["p_ids.npy", "p_idx.npz"]


PARTS = ["green", " bottles", "it's", " ", "\n", "\n\n  ", "--", "世界", "12", "<|endoftext|>", "_"]


@given(st.integers(0, 1000), st.sampled_from(BACKENDS))
def test_a_long_text_read_in_blocks_tokenizes_as_a_whole(seed, backend):
    text = "x" + "".join(np.random.default_rng(seed).choice(PARTS, 1500)) + "x"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_CHARACTERS", 400)
        ids, _ = tokenize(
            "a.txt", text, LibraryTokenizer("own", backend, {"eos_token": "<|endoftext|>"})
        )
    assert ids == [*backend.encode(text).ids, 0]


def test_a_folder_with_only_vocabulary_and_merges():
    BACKENDS[0].model.save(".")
    assert load_tokenizer(".").encode([TEXT])[0].tolist() == BACKENDS[0].encode(TEXT).ids


def test_the_command_reads_folders_under_an_ascii_locale():
    Path("in/deep").mkdir(parents=True)
    Path("in/deep/b.jsonl").write_text('{"body": "世"}', "utf-8")
    Path("in/a.txt").write_text("🙂", "utf-8")
    Path("in/picture.png").write_bytes(b"\0")
    options = ["--tokenizer", "bytes", "--output", "p", "--text-field", "body"]
    done = run_command("preprocess", "in", *options, LC_ALL="C", PYTHONUTF8="0")
    assert done.stdout == "2 documents, 9 tokens: p_ids.npy, p_idx.npz\n"
    assert np.load("p_ids.npy").tolist() == [*"🙂".encode(), 256, *"世".encode(), 256]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_input(name):
    def peak(megabytes):
        Path(name).write_text((json.dumps({"text": TEXT[:990]}) + "\n") * 1000 * megabytes)
        script = (
            # The threads' timing decides how many batches are held, so keep each one small.
            "import fleetx.data.pretraining.preprocess as p; p._BATCH_CHARACTERS_PER_CORE //= 8;"
            "from fleetx.cli import main; from fleetx.common.machine import peak_resident_bytes;"
            f"main(['preprocess', '{name}', '--tokenizer=bytes', '--output=p']);"
            "print(peak_resident_bytes())"
        )
        env = environment(OMP_NUM_THREADS="2")
        return int(subprocess.check_output([sys.executable, "-c", script], env=env).split()[-1])

    assert peak(80) - peak(8) < 10e6
