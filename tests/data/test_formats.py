"""The same records give the same result in every format, encoding and compression."""

import csv
import os
import subprocess
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.common import text as text_files
from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning.instructions import read_rows
from fleetx.data.readers import delimited
from fleetx.data.readers.chats import listed_chat
from fleetx.data.readers.documents import read_documents
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.readers.prompts import read_prompts
from tests.data_files import COMPRESSORS, NAMES, write_files, write_records
from tests.helpers import TEXT, assert_same_bits, command, environment, tensors, train

TEXTS = [' = Café "世界" =', "a, b;\tc\n\n  d 🙂\n", "007"]
IDS = [id_ for text in TEXTS for id_ in (*text.encode(), 256)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "Yes,\nit is."}]


def preprocess(*arguments):
    assert main(["preprocess", *arguments, "--tokenizer", "bytes", "--output", "p"]) == 0
    return np.load("p_ids.npy").tolist()


def documents(name, reading=GUESSED):
    return ["".join(document.blocks) for document in read_documents(Path(name), reading)]


def test_every_format_gives_the_same_token_file():
    write_files({f"plain/{n}.txt": text for n, text in enumerate(TEXTS)})
    assert preprocess("plain") == IDS
    expected = Path("p_ids.npy").read_bytes(), Path("p_idx.npz").read_bytes()
    for suffix, compress in COMPRESSORS.items():
        write_files(
            {f"in{suffix}/{n}.txt{suffix}": compress(x.encode()) for n, x in enumerate(TEXTS)}
        )
    saved = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=saved, test=saved).save_to_disk("saved")
    datasets.load_from_disk("saved")["train"].map(lambda row: {"text": "a cached copy"})
    files = [str(write_records(name, RECORDS)) for name in NAMES]
    for name in [*files, *(f"in{suffix}" for suffix in COMPRESSORS), "saved", "pla?n/*.txt"]:
        preprocess(name)
        assert (Path("p_ids.npy").read_bytes(), Path("p_idx.npz").read_bytes()) == expected, name


def test_a_name_that_tells_nothing_leaves_the_format_to_the_content():
    for name in NAMES:
        assert documents(write_records(name, RECORDS).rename("part-00")) == TEXTS, name
    assert documents(write_records("c.jsonl", RECORDS).rename("c.jsonl.1")) == TEXTS
    assert documents(write_records("c.csv", RECORDS).rename("c.dat")) == TEXTS
    assert documents(write_records("c.jsonl", RECORDS).rename("unpacked.jsonl.gz")) == TEXTS
    with pytest.raises(InputError, match='part-00:1: no field "text" among body'):
        documents(write_records("c.jsonl", [{"body": "a"}]).rename("part-00"))


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet"])
def test_a_pipe(name):
    arguments = command("preprocess", "-", "--tokenizer", "bytes", "--output", "p")
    content = write_records(name, RECORDS).read_bytes()
    subprocess.run(arguments, input=content, env=environment(), check=True)
    assert np.load("p_ids.npy").tolist() == IDS


def test_a_run_trains_on_a_pipe_as_on_its_file():
    split = "Data.Train.dataset.split=[1, 1, 0]"
    train(split)
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    train(split, f"Data.Train.dataset.input_dir=/dev/fd/{reader}", out="piped")
    os.close(reader)
    assert_same_bits(tensors("piped"), tensors())


def test_tables_chats_and_prompts_come_in_every_format():
    for name in NAMES:
        path = write_records(name, [{"Text": "a, b", "label": 1, "messages": CHAT}])
        assert [x for _, x in fleetx.read_rows(path, ["text", "label"])] == [["a, b", "1"]], name
        assert [listed_chat(row).messages for row in read_rows(path, DatasetConfig())] == [CHAT]
        assert read_prompts(name)[0]["messages"] == CHAT
        assert read_prompts(name, columns=["text"]) == ["a, b"]
        assert read_prompts(str(write_records(name, RECORDS))) == TEXTS


def test_arrow_adds_no_arguments_to_a_tool_call():
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]

    chats = [chat({"city": "Lima"}), chat({"day": 3})]
    path = write_records("a.parquet", [{"messages": messages} for messages in chats])
    assert [listed_chat(row).messages for row in read_rows(path, DatasetConfig())] == chats


def test_binary_columns_are_decoded_and_odd_ones_do_no_harm():
    when = pyarrow.array([2**62], pyarrow.timestamp("us"))
    table = pyarrow.table({"text": ["café".encode()], "when": when, "image": [b"\xff\xd8"]})
    parquet.write_table(table, "a.parquet")
    assert documents("a.parquet") == read_prompts("a.parquet") == ["café"]
    assert [cells for _, cells in fleetx.read_rows("a.parquet", ["text"])] == [["café"]]
    with pytest.raises(InputError, match='row 1: the field "image" holds bytes, not text'):
        documents("a.parquet", Reading("image"))
    with pytest.raises(InputError, match=r'no field "body" among .*when'):
        documents("a.parquet", Reading("body"))


@pytest.mark.parametrize(
    ("text", "encoding", "guess"),
    [
        ("Größe “naïve” – 5 €", "cp1252", "cp1252"),
        ("今天天气很好，我们去公园散步吧。", "gbk", "gb18030"),
    ],
)
def test_an_encoding_that_is_not_unicode_is_read_and_named(text, encoding, guess, logged):
    write_files(
        {"a.csv": f"id;text\r\n1;{text}\r\n".encode(encoding), "a.txt": text.encode(encoding)}
    )
    assert documents("a.csv") == documents("a.txt") == [text]
    assert f"a.csv is not Unicode, and is read as {guess}" in logged.text


def test_the_options_override_the_guesses(logged):
    write_files({"a.csv": "id~text\n1~Привет, мир\n".encode("cp1251")})
    ids = preprocess("a.csv", "--encoding", "cp1251", "--delimiter", "~")
    assert (ids, "not Unicode" in logged.text) == ([*"Привет, мир".encode(), 256], False)
    for key, wish in ("encoding=zip", "an encoding that"), ("delimiter=ab", "one character"):
        with pytest.raises(InputError, match=f"should be {wish}"):
            fleetx.load_config("gpt_tiny", [f"Data.Train.dataset.{key}"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.text("ab é世🙂“\xa0Ã\x1b\x0c\t\n", min_size=1), st.integers(4, 40))
def test_utf_8_is_never_taken_for_anything_else_wherever_its_start_ends(text, start):
    write_files({"a.txt": text})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_START_BYTES", start)
        assert "".join(text_files.read_blocks(Path("a.txt"))) == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;\t"\n|é').map(lambda text: f" x{text}"), min_size=1),
    st.sampled_from(",;\t|"),
    st.integers(8, 40),
)
def test_a_streamed_table_comes_back_wherever_its_start_ends(texts, delimiter, start):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_LOOKAHEAD", start)
        assert documents("t.csv") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n", "a.pdf is not text, but application/pdf"),
        ("a.txt", bytes(range(128, 256)) + bytes(range(32)), "a.txt is not text"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.csv", b"id,body,type\n1,a,text\n2,b,image\n", "no header names the column text"),
        ("a.parquet", b"PAR1\x15 and no more", "a.parquet is damaged"),
        ("a.csv", b"id,body\n1,a\n", "no header names the column text; .* --text-field"),
        *((f"a.txt{x}", y(TEXT.encode())[:-30], "damaged or cut") for x, y in COMPRESSORS.items()),
        *(
            (f"a.txt{x}", y(TEXT.encode())[:12] + b"\xff" * 999, "damaged or cut")
            for x, y in COMPRESSORS.items()
        ),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_is_named(name, content, message):
    write_files({name: content})
    with pytest.raises(InputError, match=message):
        documents(name)
