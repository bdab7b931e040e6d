"""A hub data set has the rows that `datasets` gives it, and a run stays with its commit."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from huggingface_hub import constants
from pyarrow import parquet

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.common import hub
from fleetx.common.console import hush_libraries
from fleetx.common.files import cache_folder
from fleetx.config.data_section import SplitName
from fleetx.data.pretraining.documents import read_documents
from fleetx.data.readers import stores
from fleetx.data.readers.finding import choose_files, find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES
from tests.helpers import (
    SMALL,
    TEXT,
    assert_same_bits,
    column,
    command,
    contents,
    environment,
    tensors,
    train,
)
from tests.mock_hub import serving_hub
from tests.parallel.processes import start_ranks
from tests.web_server import serving_site

NAME, INPUT = "org/open", "Data.Train.dataset.input_dir"


def splits(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


REPOSITORIES = {
    "subsets": (
        "en/train-1.parquet en/train-0.parquet en/dev.parquet de/b.parquet de/a.parquet x.parquet",
        [
            {"config_name": "en", "data_files": splits(train="en/train-*", validation="en/dev*")},
            {
                "config_name": "de",
                "data_files": ["de/b.parquet", "./de/a.parquet"],
                "default": True,
            },
            {"config_name": "all", "data_files": "**/*.parquet"},
        ],
    ),
    "folders": (
        "a/train.jsonl a/test.jsonl b/1/x.jsonl b/1/.y.jsonl b/2/x.jsonl a/notes.md",
        [
            {"config_name": "default", "data_dir": "a"},
            {"config_name": "b", "data_dir": "b", "data_files": splits(train_sft="1/*", more="**")},
        ],
    ),
    "shards": (
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet "
        "data/test-00000-of-00001.parquet data/validation-00000-of-00001.parquet",
        None,
    ),
    "names": ("train.jsonl valid.jsonl test.jsonl config.json", None),
    "no splits": ("b.parquet a.parquet copy.jsonl", None),
}


@pytest.fixture
def server(monkeypatch):
    hush_libraries()
    monkeypatch.setattr(stores, "PAUSES", (0, 0))
    with serving_hub() as server:
        yield server


def publish(server, names, configs=None, rows=2, branch="main"):
    shutil.rmtree("repo", ignore_errors=True)
    for name in names.split():
        (path := Path("repo", name)).parent.mkdir(parents=True, exist_ok=True)
        texts = [f"row {n} of {rows} in {name}" for n in range(rows)]
        if path.suffix == ".parquet":
            parquet.write_table(pa.table({"text": texts}), path, compression="none")
        else:
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    keys = {"license": "mit"} | ({"configs": configs} if configs else {})
    Path("repo/README.md").write_text(f"---\n{yaml.safe_dump(keys)}---\n# A card: with [text\n")
    hub.refresh()
    return server.publish("repo", branch)


def texts_of(name, split="train"):
    files = find_files(name, DOCUMENT_SUFFIXES, split=split).files
    return ["".join(x.blocks) for file in files for x in read_documents(file)]


@pytest.mark.parametrize("layout", REPOSITORIES)
def test_each_subset_and_split_has_the_rows_of_load_dataset(server, layout, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names, configs = REPOSITORIES[layout]
    publish(server, names, configs)
    for subset in [None, *(x["config_name"] for x in configs or [])]:
        expected = datasets.load_dataset(str(Path("repo").absolute()), subset, streaming=True)
        name = f"{NAME}:{subset}" if subset else NAME
        for split, rows in expected.items():
            texts = [row["text"] for row in rows]
            assert texts_of(f"{name}:{split}") == texts_of(name, SplitName(split)) == texts
            if role := {"train": "train", "validation": "eval", "test": "test"}.get(split):
                assert texts_of(name, role) == texts


def test_only_the_chosen_files_are_downloaded(server):
    publish(server, *REPOSITORIES["subsets"])
    found = find_files(f"{NAME}:en", DOCUMENT_SUFFIXES, split="train")
    assert [x.name for x in found.validation] == ["dev.parquet"] and not found.notes
    assert set(server.sent) == {
        "README.md",
        "en/dev.parquet",
        *(f"en/train-{n}.parquet" for n in "01"),
    }


def test_a_url_names_a_revision_and_files(server):
    first = publish(server, "a/1.jsonl a/2.csv b/1.jsonl", branch="old")
    publish(server, "a/1.jsonl", rows=1)
    assert (
        texts_of(NAME) == texts_of(f"hf://datasets/{NAME}/a/1.jsonl") == ["row 0 of 1 in a/1.jsonl"]
    )
    assert texts_of(f"hf://datasets/{NAME}@old/b") == [f"row {n} of 2 in b/1.jsonl" for n in "01"]
    assert texts_of(f"hf://datasets/{NAME}@old/*/*.jsonl") == texts_of(f"{NAME}@{first}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (NAME, "has several subsets; choose a or b, as in org/open:a"),
        (f"{NAME}:c", "has no subset c; choose a or b"),
        (f"{NAME}:a:dev", "has no split dev; choose train_sft or train_gen"),
        (f"{NAME}:a", "has several splits for train; choose train_sft or train_gen"),
        (f"{NAME}:b", "has no split train; choose test"),
        (f"{NAME}@v9", "has no revision v9"),
        (f"{NAME}@script", "is built by a script"),
        (f"{NAME}@gone", "the card lists .*/3.jsonl, but there is no such file"),
        ("org/gated:b:test", "gated data set, so accept the terms"),
        ("org/corpsu", "org/corpsu is not a local path, .* the name is wrong"),
        ("org/open.jsonl", "org/open.jsonl does not exist$"),
        ("repo/open", "repo/open does not exist$"),
    ],
)
def test_what_cannot_be_chosen_says_why(server, name, message):
    publish(server, "open.py urls.txt", branch="script")
    publish(server, "1.jsonl", [{"data_files": ["1.jsonl", "3.jsonl"]}], branch="gone")
    first = {"config_name": "a", "data_files": splits(train_sft="1.jsonl", train_gen="2.jsonl")}
    publish(
        server, "1.jsonl 2.jsonl", [first, {"config_name": "b", "data_files": splits(test="2*")}]
    )
    with pytest.raises(InputError, match=message):
        texts_of(name)


def test_a_local_path_wins(server):
    publish(server, "a.jsonl")
    Path(NAME).mkdir(parents=True)
    Path(NAME, "a.txt").write_text("local")
    assert texts_of(NAME) == ["local"] != texts_of(f"hf://datasets/{NAME}")


@pytest.mark.parametrize("name", ["data/corpus", "output/tokens", "out/best", "out"])
def test_a_missing_path_of_the_manual_is_no_hub_name(server, name):
    with pytest.raises(InputError, match=f"^{name} does not exist$"):
        texts_of(name)
    with pytest.raises(InputError, match=f"^{name} does not exist$"):
        hub.find_file(name, "config.json")


def test_a_runs_local_path_never_becomes_a_hub_name(server):
    publish(server, "a.jsonl", rows=100)
    shutil.copytree("repo", NAME)
    keys = f"{INPUT}={NAME}", "Data.Train.dataset.split=[8,2,0]"
    train(*keys, "Engine.max_steps=1")
    shutil.rmtree("org")
    with pytest.raises(InputError, match=f"{NAME} does not exist$"):
        fleetx.evaluate("out")
    with pytest.raises(InputError, match=f"{NAME} does not exist$"):
        train(*keys, "Engine.save_load.new_data=true")
    assert not server.sent


def test_preprocess_streams_through_breaks(server, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    publish(server, "train-0.parquet train-1.parquet test.parquet", rows=5000)
    server.break_after = 100_000
    for name, prefix in (NAME, "remote"), ("repo", "local"):
        assert main(["preprocess", name, "--tokenizer=bytes", f"--output={prefix}"]) == 0
    assert Path("remote_ids.npy").read_bytes() == Path("local_ids.npy").read_bytes()
    assert server.breaks and not [x for x in contents("hub") if x.suffix == ".parquet"]
    assert main(["preprocess", "org/gated", "--tokenizer=bytes", "--output=p"]) == 2
    assert "gated data set" in capsys.readouterr().err


def test_preprocess_goes_on_although_the_card_has_changed(server, logged):
    publish(server, "a.jsonl b.jsonl", rows=20_000)
    arguments = ["preprocess", NAME, "--tokenizer=bytes", "--output=p"]
    Path("repo/b.jsonl").write_text('{"text": "b"}\n' * 100_000 + "{")
    server.publish("repo")
    assert main(arguments) == 2
    publish(server, "a.jsonl b.jsonl", [{"data_files": "*.jsonl"}], rows=20_000)
    assert main(arguments) == 0 and "continuing after 1 of 2 files" in logged.text


def test_the_start_of_a_file_needs_no_more_of_it(server):
    publish(server, "a.jsonl", rows=200_000)
    (file,) = choose_files(NAME, DOCUMENT_SUFFIXES).files
    assert next(read_documents(file)).where == f"hf://datasets/{NAME}/a.jsonl:1"
    assert server.sent["a.jsonl"] < Path("repo/a.jsonl").stat().st_size / 2


def test_a_run_stays_with_its_commit_and_resumes_offline(server, monkeypatch):
    commit = publish(server, "a.parquet", rows=100)
    keys = "Data.Train.dataset.split=[8,2,0]", "Engine.eval_freq=2"
    train(f"{INPUT}=repo", *keys, out="local")
    scores = fleetx.evaluate("local")
    train(f"{INPUT}={NAME}", *keys, "Engine.max_steps=2")
    note = json.loads(Path("out/checkpoints/step_00000002/data.json").read_text())
    assert note == {"version": 1, "commits": {NAME: commit}}

    publish(server, "a.parquet", rows=90)
    train(f"{INPUT}={NAME}", *keys, "Engine.max_steps=4")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        train(f"{INPUT}={NAME}", *keys)
        train(f"{INPUT}={NAME}", *keys, "Engine.max_steps=2", out="offline")
    assert_same_bits(tensors(), tensors("local"))
    assert column("loss", "offline") == column("loss")[:2]
    publish(server, "open.py")
    assert fleetx.evaluate("out") == scores
    publish(server, "a.parquet", rows=90)
    assert server.sent["a.parquet"] == len(server.commits[commit]["a.parquet"])

    outcome = train(
        f"{INPUT}={NAME}", *keys, "Engine.max_steps=7", "Engine.save_load.new_data=true"
    )
    assert server.branches["main"] in (outcome.checkpoint / "data.json").read_text()


@pytest.mark.layouts
def test_two_ranks_share_one_commit_and_one_download(server, monkeypatch):
    commit = publish(server, "a.parquet", rows=100)
    with serving_site() as site:
        Path("site/b.txt").write_text(TEXT)
        train(f"{INPUT}=[repo, site/b.txt]", out="local")
        for name, value in (environment() | server.variables).items():
            monkeypatch.setenv(name, value)
        keys = f"{INPUT}=[{NAME}, '{site.url}/b.txt']", "Distributed.dp_degree=2"
        ranks = start_ranks(2, command("train", "-c", SMALL, "--output=out", "-o", *keys))
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert column("loss") == pytest.approx(column("loss", "local"), rel=1e-5)
    assert site.sent == {"b.txt": len(TEXT)}
    assert server.sent["a.parquet"] == len(server.commits[commit]["a.parquet"])


def test_chats_validate_on_the_cards_split_and_eval_scores_it(server):
    publish(server, "x", [{"data_files": splits(train="1*", validation="2*")}])
    for name, count in ("1.jsonl", 12), ("2.jsonl", 3):
        rows = ({"prompt": f"{name[0]}+{n}", "response": "no"} for n in range(count))
        Path("repo", name).write_text("\n".join(map(json.dumps, rows)))
    server.publish("repo")
    keys = "Model.objective=sft", "Model.max_position_embeddings=64", "Engine.max_steps=2"
    train(*keys, f"{INPUT}={NAME}", "Data.Train.dataset.hold_out=0.1", "Engine.eval_freq=2")
    local = f"{INPUT}=repo/1.jsonl", "Data.Eval.dataset.input_dir=repo/2.jsonl"
    train(*keys, *local, "Engine.eval_freq=2", out="local")
    assert column("loss", split="eval") == column("loss", "local", "eval")
    assert fleetx.evaluate("out", NAME) == fleetx.evaluate("local", "repo/2.jsonl")
    assert fleetx.evaluate("out", f"{NAME}:train")["examples"] == 12


@pytest.mark.parametrize("is_url", [False, True])
def test_eval_compares_with_the_training_rows_only_if_they_are_cached(server, logged, is_url):
    rows = "\n".join(json.dumps({"prompt": f"{n}", "response": "no"}) for n in range(4))
    with serving_site() as site:
        Path("site/a.jsonl").write_text(rows)
        server.publish("site")
        source, sent = (f"{site.url}/a.jsonl", site.sent) if is_url else (NAME, server.sent)
        keys = "Model.objective=sft", "Model.max_position_embeddings=64", "Engine.max_steps=0"
        train(*keys, f"{INPUT}={source}")
        fleetx.evaluate("out", "site/a.jsonl")
        assert "4 of 4 eval rows are also training rows" in logged.text
        for copy in *Path("hub").rglob("a.jsonl"), *cache_folder("downloads").rglob("a.jsonl"):
            copy.resolve().unlink()
        sent.clear()
        assert fleetx.evaluate("out", "site/a.jsonl")["examples"] == 4 and not sent


def test_distillation_asks_the_server_anew_in_each_call():
    train("Engine.max_steps=0", out="teacher")
    with serving_site() as site:
        keys = "Model.objective=distill", "Model.teacher.pretrained=teacher", "Engine.max_steps=0"
        with pytest.raises(InputError, match="does not exist"):
            train(*keys, f"{INPUT}={site.url}/a.txt")
        Path("site/a.txt").write_text(TEXT)
        assert train(*keys, f"{INPUT}={site.url}/a.txt").checkpoint
