"""Input beyond the stated limits is refused, in a process that may take 1.5 GiB."""

import codecs
import io
import pickle
import resource
import subprocess
import sys
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from fleetx import InputError, load_config
from fleetx.checkpoint.formats.pickles import read_pickled_arrays
from fleetx.data.pretraining.token_files import open_token_file
from tests.data_files import COMPRESSORS
from tests.helpers import environment

CAP = 3 << 29
READ = """
import sys
from pathlib import Path
from fleetx import InputError, load_config
from fleetx.common.text import read_json_object
from fleetx.data import evaluation_sets
from fleetx.data.pretraining import preprocess
from fleetx.data.readers import prompts, tables
from fleetx.data.readers.formats import GUESSED
from fleetx.data.tokenizers.library import ByteTokenizer

byte = ByteTokenizer()
for name, read in {
    "config.yaml": load_config,
    "config.json": read_json_object,
    "text.txt": lambda path: preprocess.preprocess_files([path], GUESSED, byte, Path("p")),
    "corpus.jsonl": lambda path: preprocess.preprocess_files([path], GUESSED, byte, Path("p")),
    "lambada.jsonl": lambda path: evaluation_sets.lambada_passages(path, byte, 8),
    "prompts.txt": lambda path: prompts.read_prompts(str(path)),
    "table.csv": lambda path: list(tables.read_rows(path, ["text"])),
}.items():
    Path(name).symlink_to("endless")
    try:
        read(Path(name))
    except InputError as error:
        print(error)
"""


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_line_of_four_gigabytes_is_refused_by_every_reader(compress):
    Path("endless").write_bytes(compress(b"\n") + compress(b"a" * (1 << 22)) * 1024)
    done = subprocess.run(
        [sys.executable, "-c", READ],
        env=environment(OPENBLAS_NUM_THREADS="1"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        capture_output=True,
        text=True,
    )
    too_long = ":2: the line is longer than 67,108,864 characters"
    assert done.stdout.splitlines() == [
        "config.yaml is too long for a configuration: over 1,048,576 characters",
        "config.json is too long for a JSON file: over 268,435,456 characters",
        "text.txt: has over 8,388,608 characters in a row in which no word ends, so this is not "
        "text",
        *(
            name + too_long
            for name in ("corpus.jsonl", "lambada.jsonl", "prompts.txt", "table.csv")
        ),
    ], done.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: " + "[" * 100_000, "nested over 32 levels"),
        ("a: &a [*a]", "nested over 32 levels"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "expands to over 1,048,576 characters"),
        ("_base_: 1.yaml", "leads through over 32 files"),
    ],
    ids=range(4),
)
def test_a_configuration_cannot_grow_without_bound(content, message):
    for number in range(1, 40):
        Path(f"{number}.yaml").write_text(f"_base_: {number + 1}.yaml")
    Path("0.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config("0.yaml")


def test_an_index_cannot_claim_more_than_its_tokens_need():
    np.save("p_ids.npy", np.arange(5))
    np.savez_compressed("p_idx.npz", lens=np.zeros(1 << 23, np.int32))
    with pytest.raises(InputError, match=r"lens\.npy is too large for 5 tokens"):
        open_token_file(Path("p_ids.npy"))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i4", "fortran_order": False, "shape": (1 << 50,)}
    )
    with zipfile.ZipFile("p_idx.npz", "w") as index:
        index.writestr("lens.npy", header.getvalue())
    Path("vast.npy").write_bytes(header.getvalue())
    for name in ("p_ids.npy", "vast.npy"):
        with pytest.raises(InputError, match="is damaged"):
            open_token_file(Path(name))


class Copy:
    text = "x" * 10_000

    def __reduce__(self):
        return codecs.encode, (self.text, "latin1")


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(reduce(lambda inner, _: (inner, inner), range(60), ())),
        pickle.dumps([Copy() for _ in range(100)]),
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"),
    ],
    ids=["shared tuples", "copies of one text", "a claimed length"],
)
def test_a_pickle_cannot_describe_more_than_it_holds(content):
    Path("model.pdparams").write_bytes(content)
    with pytest.raises(InputError, match=r"far more objects|is damaged"):
        read_pickled_arrays(Path("model.pdparams"))
