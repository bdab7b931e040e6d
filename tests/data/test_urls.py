"""Data at a URL gives what the same files give on disk, whatever happens to the connection."""

import base64
import gzip
import json
import logging
import lzma
import random
import shutil
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.common import hub, urls
from fleetx.data.readers import stores, streams
from fleetx.data.readers.finding import choose_files, find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES
from tests.helpers import TEXT, assert_same_bits, contents, small_config, tensors, train
from tests.web_server import serving_site

INPUT = "Data.Train.dataset.input_dir"
TEXTS = [random.Random(n).randbytes(500).hex(" ", 3) for n in range(300)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr(stores, "PAUSES", (0, 0, 0))
    hub.refresh()


@pytest.fixture
def site():
    with serving_site() as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def upload(s3_server, monkeypatch):
    """Copies the folder `site` to a new bucket, and returns its URL."""
    import s3fs

    fake = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing")
    own = {"AWS_ENDPOINT_URL": s3_server, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (fake | own | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    system = s3fs.S3FileSystem(skip_instance_cache=True)
    system.mkdir(bucket := Path.cwd().name.replace("_", "-"))

    def copy():
        system.pipe({f"{bucket}/{x.relative_to('site')}": y for x, y in contents("site").items()})
        return f"s3://{bucket}"

    return copy


@pytest.fixture(params=["http", "s3"])
def publish(request):
    if request.param == "s3":
        return request.getfixturevalue("upload")
    url = request.getfixturevalue("site").url
    return lambda: url


def write(name, content=LINES):
    (path := Path("site", name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.table({"other": TEXTS[::-1], "text": TEXTS})
        return parquet.write_table(table, path, row_group_size=100)
    compress = {".gz": gzip.compress, ".xz": lambda x: lzma.compress(x, preset=0)}
    compress[".zst"] = lambda x: pa.compress(x, "zstd", asbytes=True)
    return path.write_bytes(compress.get(path.suffix, bytes)(content))


def preprocess(*inputs, output="p"):
    return main(["preprocess", *inputs, "--tokenizer=bytes", f"--output={output}"])


def tokens(*inputs):
    assert preprocess(*inputs) == 0
    return Path("p_ids.npy").read_bytes(), Path("p_idx.npz").read_bytes()


def test_files_folders_and_patterns_choose_as_on_disk(publish):
    for (
        name
    ) in "b/train 1.jsonl b/c/2.txt b/val.jsonl b/README.md b/.x.txt b-2/3.txt a.txt".replace(
        "n 1", "n%1"
    ).split():
        write(f"in/{name.replace('%', ' ')}", name.encode())
    url = publish()
    for name in "in", "in/b/", "in/a.txt", "in/*/*.jsonl", "in/**/*.txt", "in/b*/", "in/[a]*":
        for split in "train", "eval" if name == "in" else None:
            local, remote = (
                find_files(f"{x}/{name}", DOCUMENT_SUFFIXES, split=split) for x in ("site", url)
            )
            assert [x.read_bytes() for x in remote.files] == [x.read_bytes() for x in local.files]
            assert remote.notes == local.notes
    for name, cause in ("in/d", "does not exist"), ("in/*.csv", "matches no file"):
        with pytest.raises(InputError, match=f"{cause}$"):
            find_files(f"{url}/{name}", DOCUMENT_SUFFIXES)


def test_preprocess_streams_every_format(publish, monkeypatch):
    monkeypatch.setenv("FLEETX_CACHE", "cache")
    for name in "a.jsonl", "b.parquet", "c.jsonl.gz", "d.txt.zst", "e.jsonl.xz":
        write(f"in/{name}")
    write("in/f.txt", b"")
    assert tokens(f"{publish()}/in") == tokens("site/in")
    assert sum(map(len, contents("cache").values())) < 2000


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt.gz", "a.jsonl.zst"])
@pytest.mark.parametrize("lacks", ["", "has_tags", "has_ranges"])
def test_a_broken_connection_changes_no_byte(site, name, lacks):
    write(name)
    site.break_after = 50_000
    if lacks:
        setattr(site, lacks, False)
    if lacks == "has_ranges":
        site.on_break = lambda: setattr(site, "break_after", 2 * site.break_after)
    assert tokens(f"{site.url}/{name}") == tokens(f"site/{name}")
    assert site.breaks >= 2


@pytest.mark.parametrize("name", ["b.jsonl", "b.parquet", "b.txt.gz"])
def test_preprocess_gives_up_and_later_goes_on(site, name, capsys):
    write("in/a.jsonl", LINES[: LINES.index(b"\n", 5000)])
    write(f"in/{name}")
    site.break_after, site.on_break = (
        50_000,
        lambda: site.breaks > 1 and setattr(site, "break_after", 0),
    )
    assert preprocess(f"{site.url}/in/") == 2
    error = capsys.readouterr().err
    assert f"{site.url}/in/{name} could not be read" in error and "gave up" in error
    assert site.breaks < 12 and not Path("p_ids.npy").exists()
    site.break_after = None
    assert tokens(f"{site.url}/in/") == tokens("site/in")


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_file_that_changes_during_a_break_is_refused(site, has_tags, capsys):
    write("a.txt")
    site.has_tags, site.break_after = has_tags, 50_000
    site.on_break = lambda: write("a.txt", LINES.upper())
    assert preprocess(f"{site.url}/a.txt") == 2
    assert "a.txt changed while it was being read" in capsys.readouterr().err


def test_an_object_that_is_replaced_between_blocks_is_refused(upload):
    write("a.txt")
    (file,) = choose_files(f"{upload()}/a.txt", [".txt"]).files
    with pytest.raises(InputError, match="changed while"), file.stream() as stream:
        assert stream.read(10) == LINES[:10]
        write("a.txt", LINES.upper())
        upload()
        stream.read()


@pytest.fixture(scope="module")
def in_memory():
    (system := fsspec.filesystem("memory")).pipe("/seeks/a.txt", LINES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_FIRST_BLOCK", 10_000)
        yield
    system.rm("/seeks", recursive=True)


@given(st.lists(st.tuples(st.integers(0, len(LINES) + 9), st.integers(0, 200_000)), max_size=5))
def test_a_stream_seeks_as_a_file_does(in_memory, spans):
    (file,) = choose_files("memory://seeks", [".txt"]).files
    with file.stream() as stream:
        for start, length in spans:
            stream.seek(start)
            assert stream.read(length) == LINES[start : start + length]


def test_other_file_systems_and_readers_take_urls():
    write("a.jsonl")
    shutil.make_archive("all", "zip", "site")
    for url in f"file://{Path.cwd()}/site", f"zip://*.jsonl::file://{Path.cwd()}/all.zip":
        assert [cells[0] for _, cells in fleetx.read_rows(url, ["text"])] == TEXTS


def test_what_cannot_be_read_says_why(site, monkeypatch):
    write("a.txt")
    write("page.jsonl", b"\n<!DOCTYPE html><html>")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    for url, cause in [
        (f"{site.url}/page.jsonl", "is a web page"),
        ("s3://bucket/a", "run `pip install s3fs`"),
        ("s4://bucket/a", "Protocol not known"),
    ]:
        with pytest.raises(InputError, match=cause):
            find_files(url, DOCUMENT_SUFFIXES)
    write("page.txt")  # only its type says that it is one
    assert find_files(f"{site.url}/page.txt", DOCUMENT_SUFFIXES).files[0].read_bytes() == LINES
    site.has_lengths = site.has_ranges = False
    with pytest.raises(InputError, match="does not tell where the file ends"):
        find_files(f"{site.url}/a.txt", DOCUMENT_SUFFIXES)


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_run_is_that_of_the_local_file_and_notices_a_change(site, has_tags, logged):
    site.has_tags = has_tags
    write("a.txt", TEXT.encode())
    given = f"{INPUT}={site.url}/a.txt"
    train(f"{INPUT}=site/a.txt", "Engine.max_steps=4", out="local")
    train(given, "Engine.max_steps=2")
    site.is_down = True
    train(given, "Engine.max_steps=4")
    assert "going on with what the cache has" in logged.text
    assert_same_bits(tensors(), tensors("local"))
    assert site.sent == {"a.txt": len(TEXT)}

    site.is_down = False
    write("a.txt", TEXT.upper().encode())
    with pytest.raises(InputError, match="Its data has changed"):
        train(given, "Engine.max_steps=6")


@pytest.mark.parametrize(
    "command",
    [
        "train -c llama_tiny -o Engine.max_steps=1 --output",
        "preprocess site --tokenizer bytes --output",
        "tokenizer site --vocab-size 300 --output",
        "convert model --to hf",
        "merge a b --output",
        "compare a b --output",
    ],
)
def test_a_url_is_no_place_to_write_and_becomes_no_folder(command, capsys):
    write("a.jsonl")
    assert main([*command.split(), "s3://key:secret@bucket/run"]) == 2
    assert "cannot write to s3://hidden@bucket/run" in capsys.readouterr().err
    assert not [*Path().glob("s3*")]


def test_the_log_names_chats_by_their_url_and_a_flat_folder_needs_no_card(site, logged):
    for name in "ab":
        write(f"in/{name}.jsonl", json.dumps({"prompt": name, "response": "c"}).encode())
    write("in/README.md")
    rows = f"Data.Train.dataset={{name: InstructionDataset, input_dir: {site.url}/in}}"
    train(rows, "Engine.max_steps=1")
    assert f"from {site.url}/in/a.jsonl, {site.url}/in/b.jsonl" in logged.text
    assert "in/README.md" not in site.sent and "in/a.jsonl" in site.sent


def test_token_files_train_by_any_of_their_names(publish):
    Path("a.txt").write_text(TEXT)
    assert preprocess("a.txt", "--include=x", output="site/in/corpus") == 0
    train(f"{INPUT}=site/in/corpus", "Engine.max_steps=1", out="local")
    url = publish()
    for number, name in enumerate(["in", "in/corpus", "in/corpus_idx.npz", "in/*.npy"]):
        train(f"{INPUT}={url}/{name}", "Engine.max_steps=1", out=f"out{number}")
        assert_same_bits(tensors(f"out{number}"), tensors("local"))


def test_training_files_are_not_scored_as_held_out(site):
    write("in/a.txt", TEXT.encode())
    keys = [f"Data.{x}.dataset={{input_dir: {site.url}/in/, split: }}" for x in ("Train", "Eval")]
    with pytest.raises(InputError, match="which is trained on"):
        train(*keys, "Engine.eval_freq=1")


def test_credentials_reach_the_server_and_nothing_else(site, capsys, monkeypatch):
    write("a.txt", TEXT.encode())
    login = "Basic " + base64.b64encode(b"user:SECRET1").decode()
    site.admits = lambda x: x.headers["Authorization"] == login and x.path.endswith("?sig=SECRET2")
    url = site.url.replace("//", "//user:SECRET1@") + "/a.txt?sig=SECRET2"
    train(f"{INPUT}={url}", "Engine.max_steps=1")
    assert main(["eval", "out", "--data", url]) == preprocess(url) == 0
    assert preprocess(url + "3") == preprocess(url, url) == 2
    assert main(["train", "-c", "sft", "-o", f"Data.Train.dataset.input_di={url}"]) == 2
    shown = "".join(capsys.readouterr())
    assert "access was refused (HTTP 403)" in shown and "SECRET" not in shown
    assert not [x for x, content in contents(".").items() if b"SECRET" in content]
    assert "SECRET" not in repr(small_config(f"{INPUT}={url}"))

    monkeypatch.setattr(urls, "_secrets", {})  # as in a new process
    with pytest.raises(InputError, match="name the whole URL again"):
        fleetx.train(fleetx.load_config("out/config.yaml"))
    assert train(f"{INPUT}={url}", "Engine.max_steps=2").step == 2


_WORDS = st.text("abc019-_%=&.", min_size=1)


@given(
    st.sampled_from(
        [
            "https://{}:{}@host/a",
            "http://{}@h:80/a@b?{}",
            "s3://{}:x/{}@b/k",
            "az://b/k?sv={}&sig={}",
        ]
    ),
    _WORDS,
    _WORDS,
)
def test_secrets_are_hidden_and_revealed(form, first, second):
    url = form.format(f"SECRET{first}", f"SECRET{second}")
    assert "SECRET" not in (shown := urls.hidden(url)) + urls.without_secrets(f"at '{url}': no")
    assert urls.hidden(shown) == shown and urls.revealed(shown) == url


@pytest.mark.parametrize(
    "url",
    ["s3://b/a?.txt", "abfs://box@account/a", "hf://datasets/a/b@v1:c", "http://h:80/a@b", "a?b"],
)
def test_other_names_stay_as_they_are(url):
    assert urls.hidden(url) == str(urls.path_of(url)) == url
