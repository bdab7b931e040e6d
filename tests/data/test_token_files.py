from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.pretraining.preprocess import Place, writing_tokens
from fleetx.data.pretraining.token_files import numpy_ids, open_token_file, sample_checksum
from fleetx.data.tokenizers.library import ByteTokenizer
from tests.helpers import ids_of

IDS = np.array([50256, 0, 13, 262, 40000, 7])
WIDE_IDS = np.array([50256, 70000, 13, 128000, 5, 9])


def write_llmc(path, magic, version, ids):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    Path(path).write_bytes(header.tobytes() + ids.tobytes())


def write_fleetx(ids):
    np.save("p_ids.npy", ids)
    np.savez("p_idx.npz", lens=np.array([2, len(ids) - 2], np.int32), docs=np.arange(3))


def read(path, dtype=None):
    return ids_of(open_token_file(Path(path), dtype))


@pytest.mark.parametrize(("ids", "dtype"), [(IDS, "<u2"), (IDS, "<i4"), (WIDE_IDS, "<i4")])
def test_every_format_keeps_its_ids(ids, dtype):
    stored = ids.astype(dtype)
    write_fleetx(stored)
    stored.tofile("bare.bin")
    write_llmc("llmc.bin", *((20240520, 1) if dtype == "<u2" else (20240801, 7)), stored)
    assert read("p_ids.npy") == read("bare.bin") == read("llmc.bin") == ids.tolist()


def test_a_small_vocabulary_as_uint16_is_not_taken_for_int32():
    ids = np.random.default_rng(0).integers(65, size=1000).astype("<u2")
    ids.tofile("a.bin")
    assert read("a.bin") == ids.tolist()


@pytest.mark.parametrize(("dtype", "odd"), [("<i8", 5), ("<i4", -100), ("<i4", 1 << 30)])
def test_a_wide_type_is_not_taken_for_a_narrow_one(dtype, odd):
    ids = np.random.default_rng(0).integers(128_000, size=1000).astype(dtype)
    ids[77] = odd
    ids.tofile("a.bin")
    assert read("a.bin") == ids.tolist()


def test_an_altered_token_is_found_wherever_it_lies():
    with writing_tokens(Path("p"), ByteTokenizer()) as writer:
        writer.rewind(Place())
        writer.extend(np.ones(3_000_000, np.int32))
        writer.end_document()
    ids = np.load("p_ids.npy")
    ids[20_000] = 2
    np.save("p_ids.npy", ids)
    assert np.load("p_idx.npz")["fleetx_crc32"] == sample_checksum(numpy_ids(Path("p_ids.npy")))
    with pytest.raises(InputError, match="was altered"):
        read("p_ids.npy")


def test_an_ambiguous_file_asks_for_its_type():
    np.array([1, 2, 3, 1], "<u2").tofile("a.bin")
    with pytest.raises(InputError, match=r"set dataset\.dtype"):
        read("a.bin")
    assert read("a.bin", "uint16") == [1, 2, 3, 1]


def test_damage_is_named():
    write_llmc("a.bin", 20240520, 1, IDS.astype("<u2"))
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:-2])
    with pytest.raises(InputError, match="header promises 1,036"):
        read("a.bin")
    write_fleetx(IDS)
    np.save("p_ids.npy", IDS[1:])
    with pytest.raises(InputError, match="does not describe the 5 tokens"):
        read("p_ids.npy")
    np.savez("p_idx.npz", lens=np.array([5], object))
    with pytest.raises(InputError, match=r"p_idx\.npz is damaged"):
        read("p_ids.npy")
    np.savez("p_idx.npz", lens=[5], fleetx_version=2)
    with pytest.raises(InputError, match="upgrade fleetx"):
        read("p_ids.npy")


@given(
    st.sampled_from(["p_ids.npy", "p_idx.npz"]),
    st.integers(0, 999),
    st.none() | st.binary(min_size=1, max_size=2),
)
def test_a_cut_or_altered_file_opens_or_is_refused(name, place, replacement):
    write_fleetx(IDS.astype("<u2"))
    content = Path(name).read_bytes()
    place %= len(content)
    rest = b"" if replacement is None else replacement + content[place + len(replacement) :]
    Path(name).write_bytes(content[:place] + rest)
    try:
        assert len(read("p_ids.npy")) == len(IDS)
    except InputError as error:
        assert "p_id" in str(error)
