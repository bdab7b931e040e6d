"""Each reader of users' files, on each way to save a file."""

import json
from pathlib import Path

import pytest

from fleetx import InputError, load_config
from fleetx.data.evaluation_sets import lambada_passages
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.labelled import TextEncoder, find_labels, read_labelled, to_examples
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.readers.chats import Row, read_example
from fleetx.data.readers.prompts import read_prompts
from fleetx.data.readers.records import read_records
from fleetx.data.tokenizers.library import ByteTokenizer

TEXTS = ["Café 世界 🙂", "a b"]
ENCODER = TextEncoder(ByteTokenizer(), 99, False)
OWN_TABLE = glue.Task(("text",))


def lines(field):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in TEXTS)


def documents(path):
    return list(filter(None, ("".join(x.blocks) for x in read_documents(path))))


def labelled(path, task=OWN_TABLE):
    rows = list(read_labelled(path, task, True))
    examples = to_examples(rows, find_labels(rows) if task is OWN_TABLE else task.labels, ENCODER)
    return [(*row.texts, x[2].item()) for row, x in zip(rows, examples, strict=True)]


READERS = {  # the clean file, its reader, and the right result
    "a.yaml": (
        "Engine:\n  save_load:\n    output_dir: Café 世界\n",
        lambda path: load_config(path).engine.save_load.output_dir,
        "Café 世界",
    ),
    "corpus.txt": ("Café\n\n世界\n", documents, ["Café\n\n世界\n"]),
    "corpus.jsonl": (lines("text"), documents, TEXTS),
    "prompts.txt": ("\n".join([*TEXTS, ""]), lambda path: read_prompts(str(path)), TEXTS),
    "prompts.jsonl": (lines("prompt"), lambda path: read_prompts(str(path)), TEXTS),
    "lambada.jsonl": (
        lines("text"),
        lambda path: [
            (bytes(x.tolist()), n) for x, n in lambada_passages(path, ByteTokenizer(), 99)
        ],
        [(TEXTS[0].encode(), 5), (b"a b", 2)],
    ),
    "lessons.jsonl": (
        '{"prompt": "Café", "response": "世界"}\n',
        lambda path: [
            read_example(Row(*x), "prompt", "response") for x in read_records(path, ["prompt"])
        ],
        [("Café", "世界")],
    ),
    "own.csv": ("text,label\nCafé,yes\na b,no\n", labelled, [("Café", 1), ("a b", 0)]),
    "dev.tsv": (
        "index\tsentence1\tsentence2\tlabel\n0\tCafé\ta b\tnot_entailment\n",
        lambda path: labelled(path, glue.TASKS["RTE"]),
        [("Café", "a b", 1)],
    ),
}
FORMS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"{text}\n\n".encode(),
}


@pytest.mark.parametrize("name", READERS)
def test_every_form_gives_the_clean_files_result(name):
    content, read, expected = READERS[name]
    path = Path("größe 一", name)
    path.parent.mkdir()
    for form, saved in FORMS.items():
        path.write_bytes(saved(content))
        assert read(path) == expected, form


@pytest.mark.parametrize("delimiter", "\t,;|")
def test_a_glue_file_from_a_spreadsheet(delimiter):
    rows = [["Sentence1", "SENTENCE2", "Label"], ['a ""b""\n\t\tc', "d", "Not_Entailment"]]
    table = "".join(delimiter.join(f'"{cell}"' for cell in row) + "\n" for row in rows)
    Path("dev.tsv").write_text(f"RTE, as of May\n\n{table}")
    assert labelled(Path("dev.tsv"), glue.TASKS["RTE"]) == [('a "b"\n\t\tc', "d", 1)]


def test_options_in_any_letter_case():
    Path("a.yaml").write_text(
        "Model: {module: gptmodule, use_recompute: TRUE}\nOptimizer: {name: sgd}"
    )
    config = load_config("a.yaml")
    assert (config.model.module, config.optimizer.name) == ("GPTModule", "SGD")
    assert config.model.use_recompute


def test_decimal_commas_and_a_total_are_named(logged):
    Path("a.csv").write_text("text;label\na;2\nb;4,5\nc;1,25\n")
    with pytest.raises(InputError, match=r"a\.csv:3: the label is '4,5', but should be a number"):
        labelled(Path("a.csv"))
    Path("a.csv").write_text("text;label\na;2\nb;4.5\n;6.5\n")
    labelled(Path("a.csv"))
    assert "a.csv:4: the row has a label but no text" in logged.text


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_serves_as_json_lines(indent, monkeypatch):
    monkeypatch.setattr("fleetx.common.text.MAX_LINE", 10)  # json.dump writes one line
    Path("a.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=indent))
    assert documents(Path("a.json")) == TEXTS
    places = [where for where, _ in read_records(Path("a.json"), ["text"])]
    assert places == ["a.json: row 1", "a.json: row 2"]


@pytest.mark.parametrize(
    ("rest", "place"), [("", "1"), (",", "1"), ("\n{}]", "2"), (", 5]", " row 2"), ("] x", "1")]
)
def test_a_broken_json_array_is_refused(rest, place):
    Path("a.json").write_text('[{"text": "a"}' + rest)
    with pytest.raises(InputError, match=rf"a\.json:{place}\b"):
        documents(Path("a.json"))
