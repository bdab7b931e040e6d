"""Our own formats, cut and altered: the result is the right data or a clear error."""

import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.checkpoint.reader import Checkpoint
from fleetx.common.files import describe_file
from fleetx.data.pretraining.preprocess import preprocess_files
from fleetx.data.pretraining.token_files import open_token_file
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.engine.resume import RunState
from fleetx.inference.export.description import read_description
from tests.helpers import assert_same_bits, ids_of, rewrite_manifest, small_config, tensors
from tests.released.test_version_1 import FILES

MANY = settings(max_examples=200)
DAMAGE = st.tuples(st.floats(0, 0.999), st.none() | st.binary(min_size=1, max_size=3))
VALUES = st.sampled_from(
    [None, -1, 0, 1, 3, 10**18, 0.5, "", "x", "../x", "/x", [], [0], [9, 9], {}]
)


@contextmanager
def damaged(path, damage):
    """Cuts the file at a place, or overwrites some bytes there."""
    whole, (place, new) = path.read_bytes(), damage
    at = int(place * len(whole))
    path.write_bytes(whole[:at] + (b"" if new is None else new + whole[at + len(new) :]))
    try:
        yield
    finally:
        path.write_bytes(whole)


def copy_of(name):
    return Path(shutil.copytree(FILES / name, Path(tempfile.mkdtemp(dir="."), "copy")))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fleetx.export(small_config(f"Model.pretrained={FILES}/checkpoint"))
        preprocess_files([Path("text.txt")], GUESSED, ByteTokenizer(), Path("tokens"))
    return folder


@MANY
@given(st.sampled_from(sorted(path.name for path in FILES.glob("checkpoint/*"))), DAMAGE)
def test_a_checkpoint(name, damage):
    folder = copy_of("checkpoint")
    with damaged(folder / name, damage):
        try:
            assert_same_bits(tensors(folder), tensors(FILES / "checkpoint"))
        except InputError as error:
            assert str(folder) in str(error)


@MANY
@given(st.sampled_from(["tokens_ids.npy", "tokens_idx.npz"]), DAMAGE)
def test_token_files(written, name, damage):
    expected = [*(written / "text.txt").read_bytes(), 256]
    with damaged(written / name, damage):
        try:
            found = open_token_file(written / "tokens_ids.npy")
            assert (ids_of(found), found.lengths.tolist()) == (expected, [len(expected)])
        except InputError as error:
            assert "tokens_id" in str(error)


@MANY
@given(st.sampled_from(["fleetx.json", "model.json", "model.pdiparams"]), DAMAGE)
def test_an_exported_model(written, name, damage):
    folder = written / "out/exported"
    expected, content = read_description(folder), (folder / name).read_bytes()
    with damaged(folder / name, damage):
        try:
            assert read_description(folder) == expected
            assert name == "fleetx.json" or (folder / name).read_bytes() == content
        except InputError as error:
            assert str(folder) in str(error)


@pytest.mark.parametrize("name", ["checkpoint", "../v2/checkpoint"])
@settings(max_examples=400)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=6), VALUES)
@example([3, 2, 3], 10**18)
def test_a_wrong_manifest_with_a_right_checksum(name, way, value):
    def change(node):
        for turn in way:
            if not (node and isinstance(node, dict | list)):
                break
            keys = [*(node if isinstance(node, dict) else range(len(node)))]
            parent, key = node, keys[turn % len(node)]
            node = parent[key]
        parent[key] = value

    rewrite_manifest(folder := copy_of(name), change=change)
    with suppress(InputError):
        found, expected = tensors(folder), tensors(FILES / name)
        assert_same_bits(found, {tensor: expected[tensor] for tensor in found})
    with suppress(InputError):
        RunState.of(Checkpoint(folder, ControlPlane()))
    with suppress(InputError):
        assert open_pretrained(str(folder), ControlPlane()).spec.hidden_size == 4


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "inner/file", "..", "a\n"])
def test_a_manifest_cannot_point_outside_its_folder(name):
    folder = copy_of("checkpoint")
    (folder.parent / "outside").write_text("secret")
    entry = describe_file(folder.parent / "outside").model_dump()
    rewrite_manifest(folder, change=lambda body: body["files"].update({name: entry}))
    with pytest.raises(InputError, match="is not valid"):
        Checkpoint(folder, ControlPlane())


def test_lora_updates_that_are_their_own_base_are_refused():
    folder = copy_of("lora/checkpoints/step_00000002")
    note = {"location": str(folder), "relative": None, "fingerprint": "0"}
    (folder / "base.json").write_text(json.dumps(note))
    rewrite_manifest(folder, "base.json")
    with pytest.raises(InputError, match="is that LoRA checkpoint itself"):
        open_pretrained(str(folder), ControlPlane())
