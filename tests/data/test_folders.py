"""What a folder gives, and what the log says of the rest."""

from pathlib import Path

import datasets
import numpy as np
import pytest

from fleetx import InputError
from fleetx.cli import main
from fleetx.config.data_section import DatasetConfig, SplitName
from fleetx.data.pretraining import preprocess
from fleetx.data.pretraining.corpus import find_corpus
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.pretraining.token_files import open_token_file
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, Reading
from tests.data_files import write_files, write_megatron, write_records
from tests.helpers import TEXT, assert_same_bits, column, ids_of, tensors, train

INPUT = "Data.Train.dataset.input_dir="
PREPROCESS = ["preprocess", "in", "--tokenizer", "bytes", "--output", "out/p"]


def found(*include, split="train"):
    result = find_files("in", DOCUMENT_SUFFIXES, Reading(include=include), split)
    return [str(file.relative_to("in")) for file in result.files], "\n".join(result.notes)


def test_a_mixed_folder_is_read_and_the_rest_is_named(logged):
    for name in ("a.jsonl.zst", "b.jsonl.xz", "c.csv.bz2", "d.parquet"):
        write_records(f"in/{name}", [{"text": name[0]}])
    write_files({"in/README.md": "R", "in/e.py": "e", "in/f.map": '{"a": 1}', "other/g.txt": "g"})
    write_records("w.jsonl", [{"text": "w"}]).rename("in/wiki_00")
    Path("in/linked").symlink_to("../other")
    Path("other/circle").symlink_to("../in")
    Path("in/gone.txt").symlink_to("nowhere")

    def text(*options):
        assert main([*PREPROCESS, *options]) == 0
        return "".join("|" if x == 256 else chr(x) for x in np.load("out/p_ids.npy"))

    assert text() == "a|b|c|d|g|"
    for line in (
        "1 file not read (gone.txt): a broken link",
        "3 files not read (e.py, f.map, wiki_00): of no known format; dataset.include or "
        "--include '*.py' '*.map' 'wiki_*' takes them",
        "1 file not read (README.md): a README or licence",
        "in: 5 files (2 .jsonl, 1 .csv, 1 .parquet, 1 .txt), 5 documents, 10 tokens",
    ):
        assert line in logged.text
    assert (
        text("--include", "*.py", "*.map", "wiki_*", "README.md", "!d.*")
        == 'R|a|b|c|e|{"a": 1}|g|w|'
    )


@pytest.mark.parametrize(
    ("names", "trained", "validated"),
    [
        ("train/00.jsonl val.jsonl.zst test.jsonl", "train/00.jsonl", "val.jsonl.zst"),
        ("c4-train.0.json c4-validation.0.json", "c4-train.0.json", "c4-validation.0.json"),
        ("a.txt valid/b.txt test_plan.txt", "a.txt test_plan.txt", "valid/b.txt"),
        ("chats.jsonl chats_test.jsonl", "chats.jsonl", "chats_test.jsonl"),
        ("blood_test.csv", "blood_test.csv", "blood_test.csv"),
    ],
)
def test_held_out_files_are_not_trained_on_unasked(names, trained, validated):
    write_files({f"in/{name}": "x" for name in names.split()})
    files, notes = found()
    assert (files, "held out, by" in notes) == (trained.split(), trained != names)
    assert found(split="eval")[0] == validated.split()
    assert found("*")[0] == sorted(names.split())


@pytest.mark.parametrize("trained", ["train", "corpus"])
@pytest.mark.parametrize("suffix", [".jsonl", ".txt"])
def test_held_out_names_as_people_write_them(trained, suffix):
    held_out = "testset|test (1)|test2|Test copy|TestSet|val_data|devset|holdout|held-out|a.test"
    kept = [trained, "testament", "contest", "values", "developer", "latest"]
    write_files({f"in/{name}{suffix}": "x" for name in (*held_out.split("|"), *kept)})
    expected = sorted(name + suffix for name in kept)
    assert found()[0] == expected
    assert [x.name for x in find_files(f"in/*{suffix}", [suffix], split="train").files] == expected
    assert found(f"test2{suffix}")[0] == sorted([*expected, f"test2{suffix}"])


def test_titles_and_source_trees_are_not_held_out():
    books = ["The Acid Test.txt", "The Great Train Robbery.txt", "license_plates.csv"]
    write_files({f"in/{name}": "x" for name in (*books, "test/a.py", "LICENSE.txt", "COPYING")})
    assert found("*.py")[0] == [*books, "test/a.py"]
    write_files({"in/train.dat": "x", "in/test.dat": "x"})
    assert found("*.dat")[0] == [*books, "train.dat"]


def test_only_held_out_files_have_to_be_named():
    write_files({"in/README.md": "x", "in/test.csv": "x", "val/val_00.csv": "x"})
    with pytest.raises(InputError, match=r"holds no data files.*\(test.csv\): held out"):
        found()
    for name in ("in/test*", "val", "in/README*"):
        assert len(find_files(name, DOCUMENT_SUFFIXES, split="train").files) == 1


@pytest.mark.parametrize("layout", ["hub", "saved"])
def test_a_folder_with_several_training_splits_needs_the_name_of_one(layout):
    names = ["train_gen", "train_sft", "train_sft_long", "unsupervised", "test_sft"]
    splits = {name: datasets.Dataset.from_list([{"text": name * 9}]) for name in names}
    if layout == "saved":
        datasets.DatasetDict(splits).save_to_disk("in")
    else:
        for name, rows in splits.items():
            rows.to_parquet(f"in/data/{name}-00000-of-00001.parquet")
    with pytest.raises(InputError, match=r"set dataset\.split to train_gen, train_sft, "):
        found()
    for name in names:
        (file,) = found(split=SplitName(name))[0]
        assert ["".join(x.blocks) for x in read_documents(Path("in", file))] == [name * 9]
    with pytest.raises(InputError, match=r"has no split sft; dataset\.split may be test_sft, "):
        found(split=SplitName("sft"))


def test_views_of_one_set_are_splits_without_shard_numbers_too_but_its_parts_are_not():
    write_files({f"in/train_{part}.jsonl": '{"text": "a"}' for part in ("de", "en", "sft")})
    assert len(found()[0]) == 3
    write_files({"in/train_prefs.jsonl": '{"text": "a"}'})
    with pytest.raises(InputError, match=r"set dataset\.split to train_prefs or train_sft"):
        found()


def test_a_run_takes_the_split_that_it_names(logged):
    for name, length in ("train_a", 96), ("train_b", 192), ("test_a", 48), ("test_b", 64):
        write_records(f"in/data/{name}-00000-of-00001.parquet", [{"text": name[-1] * length}])
    train(f"{INPUT}in", "Data.Train.dataset.split=train_b", "Data.Eval.dataset.split=test_a")
    assert "(train_b-00000-of-00001.parquet), 1 document, 193 tokens" in logged.text
    assert "(test_a-00000-of-00001.parquet), 1 document, 49 tokens" in logged.text


def test_the_subsets_of_a_card_are_not_joined_unasked():
    card = "---\nconfigs:\n- config_name: main\n- config_name: socratic\n---\n# A: b: c"
    write_files({"in/README.md": card, "in/main/train.csv": "x", "in/socratic/train.csv": "x"})
    with pytest.raises(InputError, match=r"name the folder of main or socratic, .* in/\*/"):
        found()
    assert len(find_files("in/*/", DOCUMENT_SUFFIXES, split="train").files) == 2


def test_a_nanogpt_folder_trains_on_one_file_and_validates_on_the_other(logged):
    ids = np.frombuffer(TEXT.encode(), np.uint8).astype("<u2")
    write_files({"in/train.bin": ids[:960].tobytes(), "in/val.bin": ids[960:1200].tobytes()})
    write_files({"in/input.txt": TEXT})
    train(f"{INPUT}in", "Data.Eval.dataset.shuffle=false")
    for line in (
        "59 samples of 16",
        "14 samples of 16",
        "(val.bin): held out",
        "(input.txt): token",
    ):
        assert line in logged.text
    assert "in: 1 file (train.bin), 960 tokens; the run takes 0.407 epochs" in logged.text


def test_text_beside_a_stray_array_can_be_chosen():
    write_files({"in/book.txt": TEXT})
    np.save("in/labels.npy", np.ones(99, int))
    with pytest.raises(InputError, match=r"--include '!\*\.npy' reads the text"):
        find_corpus("in", DatasetConfig(), "train")
    train(f"{INPUT}in", "Data.Train.dataset.include='!*.npy'", out="book")
    train()
    assert_same_bits(tensors("book"), tensors())


def test_each_source_of_a_blend_tells_its_epochs(logged):
    write_files({"a.txt": "a" * 96, "b.txt": "b" * 192})
    train(INPUT + "[{path: a.txt, weight: 3}, b.txt]")  # 24 samples, of 6 and 12
    assert "a.txt: 1 file, 1 document, 97 tokens; the run takes 3 epochs" in logged.text
    assert "b.txt: 1 file, 1 document, 193 tokens; the run takes 0.5 epochs" in logged.text


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
def test_megatrons_index_gives_the_type_and_the_documents(dtype, code):
    write_megatron([[1, 2], [3], [4, 5, 6, 7]], [0, 2, 3], dtype, code)
    tokens = open_token_file(Path("m.bin"))
    assert (ids_of(tokens), tokens.lengths.tolist()) == ([1, 2, 3, 4, 5, 6, 7], [3, 4])


def test_megatrons_files_go_by_any_of_their_names_and_damage_is_named():
    write_megatron([[*TEXT.encode(), 256]], [0, 1])
    train()
    for name in ("m", "m.idx", "m.bin"):
        train(INPUT + name, out=f"of {name}")
        assert column("loss", f"of {name}") == column("loss")
    index = Path("m.idx").read_bytes()
    for content, message in (
        (index[:-8], "is cut short"),
        (b"junk", "is no Megatron index"),
        (index[:34] + b"\1" + index[35:], "does not describe"),
    ):
        Path("m.idx").write_bytes(content)
        with pytest.raises(InputError, match=f"m.idx {message}"):
            open_token_file(Path("m.bin"))


@pytest.fixture
def interrupted(monkeypatch):
    """Stops within the seventh of ten files. Returns the files that are opened afterwards."""
    write_files({f"in/{n}.txt": f"{n} {TEXT}" for n in range(10)})
    read, opened = preprocess.read_documents, []

    def spy(path, *rest):
        opened.append(path.name)
        yield from read(path, *rest)
        if opened == [f"{n}.txt" for n in range(7)]:
            raise KeyboardInterrupt

    monkeypatch.setattr(preprocess, "_BATCH_CHARACTERS_PER_CORE", 1)
    monkeypatch.setattr(preprocess, "read_documents", spy)
    assert main(PREPROCESS) == 130
    assert not Path("out/p_ids.npy").exists()
    opened[:] = ["again"]
    return opened


def expected_ids():
    return [x for path in sorted(Path("in").iterdir()) for x in (*path.read_bytes(), 256)]


def test_an_interrupted_preprocess_continues_where_it_stopped(interrupted, capsys):
    Path("in/9.txt").write_text("a later file may change")
    assert main(PREPROCESS) == 0
    assert interrupted[1:] == [f"{n}.txt" for n in range(5, 10)]
    tokens = open_token_file(Path("out/p_ids.npy"))
    assert (ids_of(tokens), np.load("out/p_idx.npz")["docs"].tolist()) == (
        expected_ids(),
        [*range(11)],
    )
    assert capsys.readouterr().out.startswith(f"10 documents, {len(expected_ids()):,} tokens")
    assert sorted(path.name for path in Path("out").iterdir()) == ["p_ids.npy", "p_idx.npz"]


@pytest.mark.parametrize(
    "changed", ["in/0.txt", "out/.p.partial/ids", "out/.p.partial/progress.json"]
)
def test_it_starts_anew_if_what_it_had_is_no_longer_true(interrupted, changed):
    Path(changed).write_text("changed")
    assert main(PREPROCESS) == 0
    assert ids_of(open_token_file(Path("out/p_ids.npy"))) == expected_ids()


def test_a_split_without_files_takes_the_other_held_out_ones_but_no_training_files(logged):
    write_files({"in/train.txt": TEXT, "in/test.txt": TEXT[:200]})
    train(f"{INPUT}in", "Data.Eval.dataset.shuffle=false", out="held out")
    assert "the eval split is in: 1 file (test.txt)" in logged.text
    Path("in/test.txt").unlink()
    with pytest.raises(InputError, match="has training files, but none for the eval split"):
        found(split="eval")


def test_what_looks_like_a_slip_is_named(logged, capsys):
    write_files({"in/a.txt": "a", "in/m.bin": "m", "in/m.idx": "m"})
    assert main([*PREPROCESS, "--include", "*.pyy"]) == 0
    for line in "no file matches '*.pyy'", "(m.bin, m.idx): token files, not text":
        assert line in logged.text
    for name, message in ("a.txt", "more than once"), ("m.bin", "is named like a token file"):
        assert main([*PREPROCESS[:2], f"in/{name}", *PREPROCESS[2:]]) == 2
        assert message in capsys.readouterr().err
    write_files({"in/package.json": '{\n"name": "a"\n}'})
    assert main([*PREPROCESS, "--include", "*.py"]) == 2
    assert "include '!*.json'" in capsys.readouterr().err
