"""A hub model's files are the newest, all of one commit, and never missing in silence."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from fleetx import InputError
from fleetx.common import hub
from fleetx.common.console import hush_libraries
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer, tokenizer_beside
from fleetx.distributed.control.agreement import agree_on_commit
from tests.mock_hub import serving_hub

MODEL = "org/open"


@pytest.fixture
def server():
    hush_libraries()
    with serving_hub() as server:
        publish(server, "first")
        yield server


def publish(server, text, branch="main"):
    Path("model/additional_chat_templates").mkdir(parents=True, exist_ok=True)
    for name, content in ByteTokenizer().as_library().files().items():
        Path("model", name).write_bytes(content)
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "a[1].bin"):
        Path("model", name).write_text(text)
    return server.publish("model", branch)


def templates():
    return {x["name"]: x["template"] for x in load_tokenizer(MODEL).settings["chat_template"]}


def weights():
    return hub.find_file(MODEL, "a[1].bin").read_text()


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_command_keeps_to_one_commit_and_the_next_takes_the_newest(server, revision, capfd):
    hub.use_revision(MODEL, revision)
    assert templates() == {"default": "first", "tool_use": "first"}
    commit = publish(server, "second")
    assert weights() == "first"
    hub.refresh()
    hub.use_revision(MODEL, revision)
    assert (weights(), hub.commit_of(MODEL)) == ("second", commit)
    assert hub.lacks_file(MODEL, "vocab.json") and hub.commit_of("model") is None
    assert capfd.readouterr() == ("", "")


def test_a_revision_is_a_branch_or_a_commit(server):
    first = hub.commit_of(MODEL)
    publish(server, "second")
    publish(server, "other", "v2")
    for revision, text in [("v2", "other"), (first, "first"), (None, "second")]:
        hub.use_revision(MODEL, revision)
        assert weights() == text
    hub.use_revision(MODEL, "v3")
    with pytest.raises(InputError, match="it has no revision v3"):
        weights()


def test_a_later_rank_takes_the_first_ranks_commit(server):
    first = server.branches["main"]
    publish(server, "second")
    agree_on_commit(SimpleNamespace(size=2, on_first=lambda *_: first), MODEL)
    hub.use_revision(MODEL, None)
    assert weights() == "first"


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_the_cache_serves_what_it_has(server, monkeypatch, offline):
    before = templates()
    hub.refresh()
    server.failing = {""}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert templates() == before and hub.lacks_file(MODEL, "model.safetensors")
    with pytest.raises(InputError, match="could not be fetched"):
        hub.lacks_file(MODEL, "a[1].bin")


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_a_file_that_could_not_be_fetched_is_an_error(server, name):
    for server.failing in ({name}, {""}):  # and then the half-filled cache does not serve
        hub.refresh()
        with pytest.raises(InputError, match="could not be fetched"):
            load_tokenizer(tokenizer_beside(MODEL))


@pytest.mark.parametrize("model", ["gated", "private"])
def test_a_model_behind_a_login_says_to_log_in(server, model):
    with pytest.raises(InputError, match=f"org/{model} .* log in with `hf auth login`"):
        load_tokenizer(f"org/{model}")
