"""Finetuning sets: how they are held, cached, and kept apart."""

import hashlib
import logging
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.common.console import log
from fleetx.common.files import cache_folder
from fleetx.data import cache
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.labelled import TextEncoder, read_labelled, to_examples
from fleetx.data.finetuning.packing import Example, Examples, PackedSamples, pack
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed.mesh import Layout
from fleetx.objectives import module_class
from tests.finetuning import write_csv, write_lines
from tests.helpers import small_config, train

CHATS = "Data.Train.dataset={name: InstructionDataset, input_dir: a.jsonl}"
PAIRS = "Data.Train.dataset={name: PreferenceDataset, input_dir: a.jsonl}"
TABLE = "Data.Train.dataset={name: TableDataset, input_dir: a.jsonl}"
KINDS = pytest.mark.parametrize("kind", [CHATS, PAIRS, TABLE], ids=["chats", "pairs", "table"])


def row(n):
    """One that each kind of set can read."""
    question = [{"role": "user", "content": f"{n}?"}]
    answers = {"response": f"{n}!", "chosen": f"{n}!", "rejected": "no"}
    return {"prompt": question, **answers, "text": f"row {n}", "label": "ab"[n % 2]}


@pytest.fixture(autouse=True)
def files(monkeypatch):
    Path("cache").mkdir()
    Path("cache/kernels").symlink_to(cache_folder("kernels"))
    monkeypatch.setenv("FLEETX_CACHE", "cache")
    write_lines("a.jsonl", map(row, range(20)))


@pytest.fixture
def tokenized(monkeypatch):
    """The texts with a digit that reach the tokenizer."""
    texts, encode = [], ByteTokenizer.encode

    def noted(tokenizer, given):
        texts.extend(text for text in given if any(map(str.isdigit, text)))
        return encode(tokenizer, given)

    monkeypatch.setattr(ByteTokenizer, "encode", noted)
    return texts


def build(*overrides, split="train"):
    config = small_config("Model.max_position_embeddings=32", *overrides)
    return module_class(config)(config, Layout()).build_data(split)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=80))
def test_packing_is_best_fit_from_the_longest_down(lengths):
    expected = []
    for number in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        rooms = [20 - sum(lengths[n] for n in own) for own in expected]
        if fitting := [room for room in rooms if room >= lengths[number]]:
            expected[rooms.index(min(fitting))].append(number)
        else:
            expected.append([number])
    assert [list(own) for own in pack(np.array(lengths), 20)] == expected


def test_the_digest_is_that_of_stored_runs():
    def example(*parts):
        return Example(*(np.array(part, np.int32) for part in parts))

    first, second, third = example([1], [0], [2]), example([3, 4], [1], [5]), example([6], [0], [7])
    samples = PackedSamples("", Examples.of([[first, second], [third]]), 1, None)
    digest = hashlib.sha256(np.array([1, 0, 2, 3, 4, 1, 5, 6, 0, 7], "<i4")).hexdigest()[:12]
    content = f"3 examples, 4 tokens #{digest}"
    assert samples.identity() == {"content": content, "samples": 2, "shuffle": False}
    batch = samples.batch(range(1, 3))
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([6, 1, 3, 4], [[7, 2, -1, 5]])


def test_a_table_takes_a_few_times_its_tokens():
    write_csv("a.csv", [{"text": f"{n:020}", "label": n % 2} for n in range(20_000)])

    def peak(count):
        rows = iter(read_labelled(Path("a.csv"), Task(("text",)), True))
        next(rows)  # the guess of the encoding has a higher peak
        rows = (row for _, row in zip(range(count), rows, strict=False))
        tracemalloc.start()
        examples = to_examples(rows, ["0", "1"], TextEncoder(ByteTokenizer(), 99, False))
        assert len(Examples.of([x] for x in examples).tokens) == 20 * count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # imports
    assert peak(12_000) - peak(4000) < 2 * 8000 * 20 * 4


@KINDS
def test_a_second_start_tokenizes_nothing_and_logs_the_same(kind, tokenized, logged):
    write_lines("a.jsonl", [*map(row, range(20)), row(10**40)])
    log.setLevel(logging.WARNING)  # as on a rank other than the first
    try:
        first = build(kind)
    finally:
        log.setLevel(logging.INFO)
    assert tokenized
    assert all(record.levelno == logging.WARNING for record in logged.records)
    tokenized.clear()
    logged.clear()
    second, said = build(kind), logged.messages
    assert not tokenized
    assert second.identity() == first.identity()
    np.testing.assert_equal(vars(second.batch(range(3))), vars(first.batch(range(3))))

    logged.clear()
    os.environ["FLEETX_CACHE"] = "empty"
    build(kind)
    assert said == logged.messages
    assert any("32" in line for line in said)  # the length that is too short for the last row


@pytest.mark.parametrize("tokenizer", ["bytes", "own"])
@KINDS
def test_a_resume_finds_the_first_starts_entries(kind, tokenizer):
    """Although it takes the tokenizer and the template from its checkpoint."""
    Path("own").mkdir()
    for name, content in ByteTokenizer().as_library().files().items():
        Path("own", name).write_bytes(content)
    run = [kind, f"Model={{tokenizer: {tokenizer}, max_position_embeddings: 32}}"]
    train(*run, "Engine.max_steps=1")
    entries = set(Path("cache/examples").iterdir())
    assert train(*run, "Engine.max_steps=2").step == 2
    assert set(Path("cache/examples").iterdir()) == entries


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (TABLE, "Data.Train.dataset.max_seq_len=4"),
        (CHATS, "Data.Train.dataset.response_field=rejected"),
        (CHATS, "Data.Train.dataset.split=[1, 1, 0]"),
        (CHATS, "Data.Train.dataset.max_examples=3"),
        (CHATS, "Data.Train.dataset.name=PreferenceDataset"),
        (CHATS, "Model.chat_template=other.jinja"),
        (TABLE, "Model.labels=[b, a]"),
        (TABLE, "Model.lead_in=true"),
    ],
)
def test_what_decides_the_examples_is_in_the_key(kind, change):
    turns = "{% for x in messages %}{{ x.content + eos_token }}{% endfor %}"
    Path("other.jinja").write_text(turns)
    before, after = build(kind).identity(), build(kind, change).identity()
    os.environ["FLEETX_CACHE"] = "empty"
    assert before != after == build(kind, change).identity()


def test_the_day_the_content_and_the_code_are_in_the_key(tokenized, monkeypatch):
    turns = "{% for x in messages %}{{ x.content + eos_token }}{% endfor %}"
    Path("dated.jinja").write_text("{{ strftime_now('%d') }}" + turns)
    dated = [CHATS, "Model.chat_template=dated.jinja"]
    assert len({build(*dated, f"Model.chat_date='2025-01-0{n}'").digest for n in (1, 2)}) == 2

    before, status = build(CHATS).digest, Path("a.jsonl").stat()
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("11!", "11."))
    os.utime("a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert build(CHATS).digest != before

    tokenized.clear()
    monkeypatch.setattr(cache, "_code_version", lambda: ["next"])
    build(CHATS)
    assert tokenized


@pytest.mark.parametrize("suffix", ["npz", "crc32"])
@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: x[:20] + bytes([x[20] ^ 0x80]) + x[21:], None]
)
def test_a_damaged_entry_is_made_again(suffix, damage, tokenized):
    expected = build(CHATS).examples
    for path in Path("cache/examples").glob(f"*.{suffix}"):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    tokenized.clear()
    np.testing.assert_equal(build(CHATS).examples, expected)
    assert tokenized


def test_a_file_that_changes_meanwhile_leaves_no_entry(monkeypatch):
    encode = ByteTokenizer.encode

    def changing(tokenizer, texts):
        write_lines("a.jsonl", map(row, range(1, 21)))
        return encode(tokenizer, texts)

    monkeypatch.setattr(ByteTokenizer, "encode", changing)
    with pytest.raises(InputError, match=r"a\.jsonl changed while it was in use"):
        build(TABLE)


@pytest.mark.parametrize("kind", [CHATS, TABLE, "Data.Train.dataset.input_dir=a.jsonl"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("Eval: {dataset: {split: [8, 2, 0]}}", "Data.Train takes all its input"),
        ("Test: {dataset: {split: [8, 0, 2], input_dir: ./a.jsonl}}", "takes all its input"),
        ("Train: {dataset: {split: [9, 1, 0]}}, Eval: {dataset: {split: [8, 2, 0]}}", "otherwise"),
        ("Eval: {sampler: {batch_size: 2}}", "would score the training file a.jsonl"),
    ],
)
def test_a_section_that_would_score_the_training_data_is_refused(kind, keys, message):
    with pytest.raises(InputError, match=message):
        small_config(kind, f"Data={{{keys}}}")


@pytest.mark.parametrize("keys", ["split: [75, 25, 0]", "input_dir: in/../a.jsonl"])
def test_one_division_may_be_spelt_in_two_ways(keys, logged):
    Path("in").mkdir()
    run = [TABLE, "Data.Train.dataset.split=[3, 1, 0]", f"Data.Eval.dataset={{{keys}}}"]
    assert len(build(*run, split="eval")) == 5
    assert "also training rows" not in logged.text


@pytest.mark.parametrize(
    "keys",
    [
        "Train: {dataset: {input_dir: in}}, Eval: {sampler: {batch_size: 2}}",
        "Train: {dataset: {input_dir: in/a.jsonl}}, Eval: {dataset: {input_dir: 'in/*.jsonl'}}",
        "Train: {dataset: {input_dir: in, split: [1, 1, 0]}}, "
        "Eval: {dataset: {input_dir: in/a.jsonl, split: [1, 1, 0]}}",
    ],
)
def test_a_folder_or_a_pattern_does_not_stand_in_for_held_out_files(keys):
    Path("in").mkdir()
    write_lines("in/a.jsonl", map(row, range(10)))
    write_lines("in/b.jsonl", map(row, range(10, 20)))
    with pytest.raises(InputError, match=r"would score the training file in/a\.jsonl"):
        build(TABLE, f"Data={{{keys}}}", split="eval")


@KINDS
def test_shared_rows_are_counted_whatever_else_they_hold(kind, logged):
    write_lines("b.jsonl", [{"id": n} | row(n) for n in range(17, 25)])
    build(kind, "Data.Eval.dataset.input_dir=b.jsonl", split="eval")
    assert "b.jsonl: 3 of 8 eval rows are also training rows" in logged.text
    keys = ["Data.Test.dataset.input_dir=b.jsonl", "Data.Train.dataset.max_examples=18"]
    build(kind, *keys, split="test")
    assert "b.jsonl: 1 of 8 test rows are also training rows" in logged.text


def test_duplicates_on_both_sides_of_a_split_are_counted(logged):
    write_lines("a.jsonl", [row(n) for n in range(20) for _ in range(2)])
    run = [TABLE, "Data.Train.dataset.split=[1, 1, 0]"]
    trained, scored = (
        [examples.at(n).tokens.tolist() for n in range(20)]
        for examples in (build(*run, split=split).examples for split in ("train", "eval"))
    )
    shared = sum(tokens in trained for tokens in scored)
    assert 0 < shared < 20
    assert f"{shared} of 20 eval rows are also training rows" in logged.text


def test_a_row_without_text_is_neither_a_class_nor_an_example(logged):
    clean = build(TABLE).identity()
    write_lines("a.jsonl", [*map(row, range(20)), {"text": " ", "label": "Total"}])
    assert build(TABLE).identity() == clean
    assert logged.text.count("a.jsonl:21: the row has a label but no text") == 1
    write_lines("a.jsonl", [row(n) | {"text": "" if n else "a"} for n in range(20)])
    with pytest.raises(InputError, match="19 of 20 rows have no text; name the column"):
        build(TABLE)


def test_whole_numbers_that_never_recur_are_no_classes():
    write_lines("a.jsonl", [row(n) | {"label": 1000 + 7 * n} for n in range(30)])
    with pytest.raises(InputError, match="30 of 30 rows have a label that no other has"):
        build(TABLE)
    assert build(TABLE, "Model.num_classes=1").examples.targets[2] == 1014


def test_a_gap_among_numbered_classes_is_no_class():
    write_lines("a.jsonl", [row(n) | {"label": [0, 1, float("nan")][n % 3]} for n in range(9)])
    with pytest.raises(InputError, match=r"a\.jsonl:3: the label is 'nan', but should be 0 or 1"):
        build(TABLE)


def test_a_text_that_spells_bos_out_gets_it_once():
    tokenizer = ByteTokenizer()
    tokenizer.prefix = (ord("^"),)
    found = TextEncoder(tokenizer, 9, False).encode([["^a"], ["a"]])
    assert [bytes(ids.tolist()) for ids in found] == [b"^a", b"^a"]
