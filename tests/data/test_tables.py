import csv
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.finetuning.labelled import Labelled, TextEncoder, find_labels
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.tables import read_table
from fleetx.data.tokenizers.library import ByteTokenizer


def cells(content, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return [row.cells for row in read_table(Path(name), Columns(["text"], optional=["label"]))]


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        ('text,label\n"a, é",1\nb,0\n', "t.csv", "utf-8-sig"),
        ("Label;Text\r\n1;a, é\r\n0;b\r\n;\r\n\r\n", "t.csv", "utf-16"),
        ('Reviews of May\n\nid, text, label,\n7, "a, é", 1,\n8, b, 0,', "t.csv", "utf-8"),
        ('Reviews, May\n\ntext,label\n"a, é",1\ntext,label\nb,0', "t.csv", "utf-8"),
        ("text\tlabel\na, é\t1\nb\t0", "t.tsv", "utf-8"),
        ('"text"\t"label"\n"a, é"\t"1"\n"b"\t"0"', "t.txt", "utf-8"),
        ('{"TEXT": "a, é", "label": 1}\n\n{"label": "0", "text": "b"}', "t.jsonl", "utf-8"),
    ],
)
def test_a_table_as_people_save_it(content, name, encoding):
    assert cells(content, name, encoding) == [["a, é", "1"], ["b", "0"]]


def test_bare_quotes_in_tab_separated_text_are_characters():
    rows = [['"Hi', "1"], ['"all"', "0"], ['there"', "1"], ['a "b" c', "0"]]
    assert cells("text\tlabel\n" + "\n".join(map("\t".join, rows)), "t.tsv") == rows


def test_two_bare_quotes_do_not_join_the_rows_between_them():
    rows = [['"Best ever', "1"], ["meh", "0"], ['I said no"', "0"]]
    assert cells("text\tlabel\n" + "\n".join(map("\t".join, rows)), "t.tsv") == rows


def test_a_faulty_first_row_of_a_table_without_a_header_is_no_title():
    Path("t.tsv").write_text("a\tb\t1\nc\t0\n")
    with pytest.raises(InputError, match=r"t\.tsv:1: has 3 cells"):
        list(read_table(Path("t.tsv"), Columns(["text", "label"], stand_in=["text", "label"])))


def test_a_single_column_may_hold_commas():
    assert cells("text\na, b\n", "t.tsv") == [["a, b", None]]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;\t"\n|é').map(lambda text: f"x{text}"), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_writer_saves_comes_back(texts, delimiter, quoting):
    rows = [[text, "1"] for text in texts]
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["text", "label"], *rows])
    assert [row.cells for row in read_table(Path("t.csv"), Columns(["text", "label"]))] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"a,1\nb,0\nc,1"\n', "t.csv:2: runs on to line 4 and has 1 cell,"),
        ('text,label\n"a\nb",1\nc, d,0\n', "t.csv:4: has 3 cells, but the table has 2 columns"),
        ('text,label\na,1\n"b,0\nc,1\n', "t.csv:3: a quoted cell is malformed"),
        ("text,text,label\na,b,1", "t.csv:1: the header names the column text more than once"),
        ("a,1\nb,0", "no header names the column text; the file starts with 'a,1'"),
        ("a,1\ntext,label\nz,0", "t.csv:2 may be the header, but a line above it may be a row"),
        ("body,kind\na,text\nb,code", "t.csv:2 may be the header"),
        ("review\ngood\ntext\nbad", "t.csv:3 may be the header"),
        ("\n", "t.csv is empty"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        cells(content)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [("10 2 2.0 -1", ["-1", "2", "10"]), ("Yes no yes", ["no", "Yes"]), ("1 2.5", [])],
)
def test_classes_follow_from_the_labels(labels, classes):
    assert find_labels([Labelled("", (), label) for label in labels.split()]) == classes


@pytest.mark.parametrize(
    ("lead_in", "expected"),
    [
        (False, ["aaaaa|b", "a|bbbbb", "aaa|bbb", "aaaaaaa", "|"]),
        (True, ["| aa| b", "| a| bb", "| aa| b", "| aaaaa", "| "]),
    ],
)
def test_the_longer_text_of_a_pair_is_cut_first(lead_in, expected):
    items = [("aaaaaaaaa", "b"), ("a", "bbbbbbbbb"), ("aaaaaa", "bbbbbb"), ("aaaaaaaaa",), ("",)]
    found = TextEncoder(ByteTokenizer(), 7, lead_in).encode(items)
    shown = ["".join("|" if token == 256 else chr(token) for token in own) for own in found]
    assert shown == expected


def test_spellings_of_a_label_are_one_class_and_a_lone_one_is_named(logged):
    labels = ["café", "cafe\u0301", "no", "ｎｏ", "no."]
    rows = [Labelled(f"t.csv:{line}", (), label) for line, label in enumerate(labels, 2)]
    assert find_labels(rows) == ["café", "no", "no."]
    assert "t.csv:6: no other row has the label 'no.'" in logged.text
