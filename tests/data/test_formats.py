"""The same records give the same result in every format, encoding and compression."""

import csv
import os
import subprocess
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import csv as arrow_csv
from pyarrow import parquet

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.common import text as text_files
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.readers import delimited
from fleetx.data.readers.chats import Row, listed_chat
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.readers.prompts import read_prompts
from fleetx.data.readers.records import read_records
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


def chats_in(path):
    return [listed_chat(Row(*item)).messages for item in read_records(path, ["messages"])]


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
        assert chats_in(path) == [CHAT]
        assert read_prompts(name)[0]["messages"] == CHAT
        assert read_prompts(name, columns=["text"]) == ["a, b"]
        assert read_prompts(str(write_records(name, RECORDS))) == TEXTS


def test_arrow_adds_no_arguments_to_a_tool_call():
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]

    chats = [chat({"city": "Lima"}), chat({"day": 3})]
    path = write_records("a.parquet", [{"messages": messages} for messages in chats])
    assert chats_in(path) == chats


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


SENTENCES = {
    "cp1252": "Die Größe des Hauses überrascht mich, denn es ist „schön“ und kostet 5 €.",
    "iso8859-2": "Dziś jest piękna pogoda, więc pójdziemy później na spacer do parku.",
    "cp1251": "Привет, как дела? Сегодня хорошая погода.",
    "gbk": "今天天气很好，我们去公园散步吧。",
    "big5": "今天天氣很好，我們去公園散步吧。",
    "euc-kr": "오늘은 날씨가 아주 좋습니다. 공원에 갑시다.",
    "iso2022_jp": "今日はとても良い天気ですね。",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_an_encoding_that_is_not_unicode_is_read_and_named(encoding, logged):
    text = SENTENCES[encoding]
    late = TEXT * 9 + text
    files = {"a.csv": f"id;text\r\n1;{text}\r\n", "a.txt": text, "late.txt": late}
    write_files({name: content.encode(encoding) for name, content in files.items()})
    assert [documents(name) for name in files] == [[text], [text], [late]]
    assert "a.csv is not Unicode, and is read as" in logged.text


@pytest.mark.parametrize("word", ["café", "It’s", "£5", "20°C", "naïve", "—", "½"])
def test_english_with_one_character_of_cp1252(word):
    text = "The king speaks to his people, and they listen.\n" * 50 + f"Third Citizen: {word}\n"
    write_files({"a.txt": text.encode("cp1252")})
    assert documents("a.txt") == [text]


@pytest.mark.parametrize("text", [*SENTENCES.values(), "Größe café", "It’s the king who speaks."])
@pytest.mark.parametrize("line", [1, 301])
def test_utf_8_with_a_stray_byte_is_refused_with_its_line(text, line):
    lines = [f"{text}\n".encode()] * 300
    lines.insert(line - 1, b"caf\xe9\n")
    write_files({"a.txt": b"".join(lines)})
    with pytest.raises(InputError, match=rf"a\.txt:{line}: a byte is not valid UTF-8"):
        documents("a.txt")


def test_a_files_start_does_not_decide_for_what_follows(monkeypatch):
    monkeypatch.setattr(text_files, "_START_BYTES", 2000)
    german = f"{SENTENCES['cp1252']}\n" * 1000
    for start in TEXT, '<meta charset="iso-8859-1">\n' + TEXT, "~{<:Ky2;S{#,~} +AGEAYgBj-\n" * 99:
        write_files({"a.txt": start + german})
        assert documents("a.txt") == [start + german]
    write_files({"a.txt": german.encode("cp1252") + "Ein schönes Café.\n".encode() * 9999})
    with pytest.raises(InputError, match="UTF-8"):
        documents("a.txt")


def test_quotes_far_into_a_corpus_of_tabs_mean_what_they_show(monkeypatch):
    monkeypatch.setattr(delimited, "_LOOKAHEAD", 30)
    texts = [*["plain"] * 20, '"Best ever', 'a "b" c', 'I said no"']
    write_files({"a.tsv": "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)})
    assert documents("a.tsv") == texts
    write_files({"a.tsv": "id\ttext\n" + '1\t"all"\n' * 20 + '1\ta "b" c\n'})
    with pytest.raises(InputError, match=r"a\.tsv:22: .*ordinary characters"):
        documents("a.tsv")


def test_records_named_txt_are_read_as_records():
    for name in "a.jsonl", "a.json", "a.csv", "a.tsv":
        path = write_records(name, RECORDS).rename("a.txt")
        assert documents(path) == read_prompts("a.txt") == TEXTS, name
    with pytest.raises(InputError, match='no field "text" among body'):
        documents(write_records("a.jsonl", [{"body": "a"}]).rename("a.txt"))
    for prose in "Text\nand more", "Text, and more", "[1] A note", "{a} is a set":
        write_files({"a.txt": prose})
        assert documents("a.txt") == [prose]


def test_what_the_libraries_write_by_default():
    frame, rows = pandas.DataFrame(RECORDS), datasets.Dataset.from_list(RECORDS)
    for name, write in {
        "csv": frame.to_csv,
        "json": frame.to_json,
        "parquet": frame.to_parquet,
        "feather": frame.to_feather,
        "category.parquet": frame.astype("category").set_index("id").to_parquet,
        "datasets.csv": rows.to_csv,
        "datasets.json": rows.to_json,
        "datasets.parquet": rows.to_parquet,
        "arrow.csv": lambda path: arrow_csv.write_csv(pyarrow.Table.from_pylist(RECORDS), path),
    }.items():
        write(f"a.{name}")
        assert documents(f"a.{name}") == TEXTS, name


def test_objects_whose_keys_differ_come_back_as_datasets_gives_them():
    rows = [
        {
            "messages": [CHAT[0] | {"name": "guest"}, CHAT[1]],
            "tools": [{"name": "tide", "parameters": {key: {"type": "string", "default": None}}}],
        }
        for key in ("port", "day")
    ]
    saved = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    saved.to_parquet("a.parquet")
    saved.to_json("a.jsonl")
    saved.save_to_disk("saved")
    for path in Path("a.parquet"), Path("a.jsonl"), *Path("saved").glob("*.arrow"):
        assert [record for _, record in read_records(path, ["messages"])] == rows, path
    kind = pyarrow.map_(pyarrow.string(), pyarrow.int8())
    parquet.write_table(pyarrow.table({"a": pyarrow.array([{"day": 3}], kind)}), "a.parquet")
    assert [record for _, record in read_records(Path("a.parquet"), ["a"])] == [{"a": {"day": 3}}]


def test_parquet_is_read_by_bytes_however_many_rows_share_a_long_text():
    length = 1 << 23
    column = pyarrow.DictionaryArray.from_arrays([0] * 64, ["the king" * (length // 8)])
    parquet.write_table(pyarrow.table({"text": column}), "a.parquet", store_schema=False)
    before, rows = pyarrow.total_allocated_bytes(), read_records(Path("a.parquet"), ["text"])
    assert len(next(rows)[1]["text"]) == length
    assert pyarrow.total_allocated_bytes() - before < 8 * length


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
        assert text_files.read_text(Path("a.txt"), len(text), "a text") == text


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
        ("a.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\nx\x9c\0\1", "a.pdf is not text"),
        ("a.txt", bytes(range(128, 256)) + bytes(range(32)), "a.txt is not text"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.csv", b"id,body,type\n1,a,text\n2,b,image\n", "may be the header.* --text-field"),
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
