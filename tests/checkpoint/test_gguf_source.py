"""GGUF files as sources of weights. tests/extras/test_llama_cpp_files.py has llama.cpp's own."""

import random
import shutil
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.pretrained import open_pretrained, with_vocabulary
from fleetx.checkpoint.source import is_packable, packed_type, read_rounded, stored_blocks
from fleetx.common.gguf_files import find_gguf
from fleetx.common.gguf_header import read_header
from fleetx.common.quantized import dequantize, rounded
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import BLOCKS, WORDS
from tests import tokenizer_kinds as kinds
from tests.gguf_models import DIFFERENT, RUNNABLE, rewrite, save
from tests.helpers import our_logits
from tests.mock_hub import serving_hub
from tests.peers import their_logits

QUICK = ("llama3", "qwen2 as llama", "gemma3_text with two ropes", "gpt_oss plain", "olmo3")
QUICK += ("deepseek_v3 with its own scales", "granitemoehybrid with experts and no positions")
QUICK += ("qwen3_5 with three values to a key", "lfm2_moe unscaled", "gemma4_text with experts")
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
IDS = list(b"To be")
UP, DOWN = "blk.0.ffn_up.weight", "blk.1.ffn_down.weight"


def opened(location="model.gguf"):
    return open_pretrained(location, ControlPlane())


def whole(model, name):
    return model.weights.read(Shard.whole(name, model.weights.shapes[name]))


def written(name="llama", dtype="float32", **options):
    peer = save(name, **options)
    fleetx.convert("hf", "model.gguf", "gguf", tokenizer="bytes", dtype=dtype)
    return peer


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in (*RUNNABLE, *DIFFERENT)
        if name != "gpt_oss"  # its file has lost `truncate`
    ],
)
def test_each_model_comes_back_with_its_logits(name):
    peer = save(name)
    fleetx.convert("hf", "model.gguf", "gguf", tokenizer="bytes", allow_differences=True)
    fleetx.convert("model.gguf", "back", "hf", allow_differences=True)
    back = transformers.AutoModelForCausalLM.from_pretrained("back")
    np.testing.assert_allclose(their_logits(back, IDS), their_logits(peer, IDS), atol=1e-4)


@pytest.mark.parametrize("name", ["gpt_oss plain", "deepseek_v3", "qwen3_5", "gemma4_text"])
def test_q4_0_has_the_values_of_int4_and_gives_its_blocks_back(name):
    written(name, "q4_0", wide=True)
    source, file, chance = opened("hf"), opened(), random.Random(0)
    assert file.weight_type == "int4"
    for tensor in filter(is_packable, source.spec.tensors().values()):
        values, is_table = whole(source, tensor.name), tensor.role == "vocabulary"
        if is_table:
            expected = rounded(values, "int8")
        else:
            expected = rounded(np.moveaxis(values, 0, -1), "int4")
            expected = np.moveaxis(expected, -1, 0)
        shard = Shard.whole(tensor.name, tensor.shape)
        for axis, length in enumerate(tensor.shape):
            start = chance.randrange(length)
            shard = shard.narrow(axis, start, chance.randint(1, length - start))
        np.testing.assert_array_equal(file.weights.read(shard), expected[shard.slices])
        np.testing.assert_array_equal(
            read_rounded(source.weights, shard, "int4"), expected[shard.slices]
        )
        if tensor.name in file.weights.quantized:
            rows = Shard.whole(tensor.name, tensor.shape).narrow(0 if is_table else 1, 1, 2)
            found = dequantize(stored_blocks(file.weights, rows, "int8"), "int8")
            own = expected[rows.slices]
            np.testing.assert_array_equal(found, own if is_table else own.reshape(len(own), -1).T)
    assert WORDS in file.weights.quantized


@pytest.mark.parametrize(
    ("dtype", "weight_type"), [("q4_0", "int4"), ("q8_0", "int8"), ("bfloat16", "bfloat16")]
)
def test_a_file_runs_in_its_own_type_as_its_source_does_in_that(dtype, weight_type):
    written(dtype=dtype, wide=True)
    expected = our_logits("hf", IDS, f"Generation.weight_type={weight_type}")
    np.testing.assert_array_equal(our_logits("model.gguf", IDS), expected)


def test_stored_blocks_are_never_quantized_again():
    written(wide=True)
    rewrite("other.gguf", types=lambda name: TensorType.Q4_0)  # with the library's scales
    fleetx.convert("other.gguf", "again.gguf", "gguf", dtype="q4_0")
    before, after = (gguf.GGUFReader(x).tensors for x in ("other.gguf", "again.gguf"))
    for old, new in zip(before, after, strict=True):
        values = [gguf.dequantize(x.data, x.tensor_type) for x in (old, new)]
        np.testing.assert_array_equal(*values)
        assert old.tensor_type == new.tensor_type or "blk" not in old.name
    grown = with_vocabulary(opened("other.gguf"), 260)
    blocks = stored_blocks(grown.weights, Shard.whole(WORDS, (260, 32)), "int8")
    table = whole(opened("other.gguf"), WORDS)
    expected = np.concatenate([table, rounded(np.tile(table.mean(0), (3, 1)), "int8")])
    np.testing.assert_array_equal(dequantize(blocks, "int8"), expected)


@pytest.mark.parametrize(
    ("usual", "weight_type", "of_the_finer"),
    [("Q4_0", "int4", "int8"), ("Q4_1", "int8", "int8"), ("Q8_0", "int8", "int4")],
)
def test_a_files_usual_type_decides_how_it_is_held(usual, weight_type, of_the_finer):
    written(wide=True)
    rewrite("mixed.gguf", types=lambda name: TensorType["Q5_1" if name == DOWN else usual])
    model, names = opened("mixed.gguf"), [f"{BLOCKS}.{n}.linear2.weight" for n in (0, 1)]
    assert model.weight_type == weight_type
    assert [packed_type(model.weights, x, "int4", False) for x in names] == ["int4", of_the_finer]
    (down,) = (x for x in gguf.GGUFReader("mixed.gguf").tensors if x.name == DOWN)
    expected = gguf.dequantize(down.data, down.tensor_type).T
    np.testing.assert_array_equal(whole(model, names[1]), expected)


def test_a_matrix_that_was_spared_from_quantization_keeps_8_bits():
    written(wide=True)
    rewrite("mixed.gguf", types=lambda name: TensorType.F16 if name == DOWN else TensorType.Q4_0)
    weights, names = opened("mixed.gguf").weights, [f"{BLOCKS}.{n}.linear2.weight" for n in (0, 1)]
    assert [packed_type(weights, x, "int4", False) for x in names] == ["int4", "int8"]


@pytest.mark.parametrize("make", [kinds.byte_level, kinds.sentencepiece_like])
def test_the_tokenizer_and_its_template_come_back(make):
    kinds.model_with(make(), settings={"chat_template": kinds.TEMPLATE}, vocab_size=420)
    fleetx.convert("hf", "model.gguf", "gguf")
    before, after = load_tokenizer("hf"), load_tokenizer(opened().tokenizer)
    text = PROBE + before.spelling(before.end_of_text) + "the end"
    ids = before.encode([text])[0].tolist()
    assert after.encode([text])[0].tolist() == ids
    assert after.decode(ids) == before.decode(ids)
    for key in ("chat_template", "prefix", "end_of_text", "vocab_size", "fingerprint"):
        assert getattr(after, key) == getattr(before, key)
    for to in ("hf", "gguf"):
        fleetx.convert("model.gguf", f"as {to}", to)
        assert load_tokenizer(f"as {to}").encode([text])[0].tolist() == ids


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "general.architecture 'mamba' is not supported"),
        ("general.type", "adapter", "is an adapter for llama.cpp"),
        ("llama.final_logit_softcapping", 30.0, "llama.final_logit_softcapping 30.0 is not"),
        ("llama.attention.causal", False, "llama.attention.causal False"),
        ("llama.attention.head_count", [4, 2], r"head_count \[4, 2\] is not supported"),
        ("llama.attention.head_count", 0, "num_attention_heads is 0"),
        ("llama.rope.dimension_count", 2, "partial_rotary_factor"),
        ("llama.rope.scaling.type", "dynamic", "rope.scaling.type 'dynamic'"),
        ("llama.embedding_length", None, "lacks the key llama.embedding_length"),
        ("llama.block_count", 3, "lacks the tensor blk.2"),
        ("llama.block_count", 1, "holds blk.1"),
        ("llama.feed_forward_length", 7, "has the shape"),
        ("tokenizer.ggml.pre", "falcon", "tokenizer.ggml.pre 'falcon' .* Model.tokenizer"),
        ("tokenizer.ggml.model", "bert", "tokenizer.ggml.model 'bert'"),
    ],
)
def test_what_we_lack_is_refused_by_name(key, value, message, llama):
    rewrite("other.gguf", {key: value})
    with pytest.raises(InputError, match=message):
        fleetx.convert("other.gguf", "back", "hf")


@pytest.fixture(scope="module")
def llama_bytes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("gguf"))
        written()
        return Path("model.gguf").read_bytes()


@pytest.fixture
def llama(llama_bytes):
    Path("model.gguf").write_bytes(llama_bytes)
    return llama_bytes


def joined(arrays):
    """As llama.cpp's converter writes some files."""
    for whole_name, layers in FUSED.items():
        for block, ending in product(("blk.0.", "blk.1."), (".weight", ".bias")):
            if arrays.keys() >= {*(names := [block + layer + ending for layer in layers])}:
                axis = int("exps" in whole_name)
                arrays[block + whole_name + ending] = np.concatenate(
                    [*map(arrays.pop, names)], axis
                )
    return arrays


@pytest.mark.parametrize(("name", "count"), [("qwen3_5_moe", 6), ("qwen2", 8)])
def test_layers_that_are_joined_in_one_tensor_are_read_apart(name, count):
    written(name, wide=True)
    for target, change in (("apart.gguf", dict), ("joined.gguf", joined)):
        rewrite(target, types=lambda name: TensorType.Q8_0, change=change)
    fewer = (len(read_header(Path(x)).tensors) for x in ("apart.gguf", "joined.gguf"))
    assert next(fewer) - next(fewer) == count
    np.testing.assert_array_equal(our_logits("joined.gguf", IDS), our_logits("apart.gguf", IDS))


def test_value_heads_that_cut_through_blocks_keep_their_stored_values():
    written("qwen3_5", hidden_size=32, intermediate_size=32)  # four heads of 8 in one block
    rewrite("small.gguf", types=lambda name: TensorType.Q4_0)
    (stored,) = (x for x in gguf.GGUFReader("small.gguf").tensors if "ssm_out" in x.name)
    tiled = gguf.dequantize(stored.data, TensorType.Q4_0).reshape(32, 2, 2, 8)
    model, name = opened("small.gguf"), f"{BLOCKS}.0.linear_attn.out_proj.weight"
    np.testing.assert_array_equal(whole(model, name), tiled.swapaxes(1, 2).reshape(32, 32).T)
    assert stored_blocks(model.weights, Shard.whole(name, (32, 32)), "int8") is None


def test_an_older_qwen3_next_has_its_projection_as_transformers_does():
    peer = written("qwen3_next as published")
    fused = peer.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy()

    def older(arrays):
        del arrays["blk.0.attn_qkv.weight"], arrays["blk.0.attn_gate.weight"]
        return arrays | {"blk.0.ssm_in.weight": fused}

    rewrite("older.gguf", change=older)
    np.testing.assert_allclose(our_logits("older.gguf", IDS), their_logits(peer, IDS), atol=1e-4)


def test_keys_of_a_block_that_reuses_anothers_are_left_out():
    written("gemma4_text")
    rewrite("more.gguf", change=lambda x: x | {"blk.4.attn_k.weight": x["blk.2.attn_k.weight"]})
    assert opened("more.gguf").left_out == ("the key and value weights that no block uses",)


def test_prediction_heads_are_left_out(llama):
    rewrite("other.gguf", {"llama.nextn_predict_layers": 1})
    model = opened("other.gguf")
    assert (model.spec.num_layers, model.left_out) == (1, ("the multi-token prediction weights",))


def test_the_header_is_the_librarys(llama):
    header, reader = read_header(Path("model.gguf")), gguf.GGUFReader("model.gguf")
    for key, value in header.values.items():
        theirs = reader.fields[key]
        is_float = theirs.types == [ValueType.FLOAT32]
        assert theirs.contents() == (np.float32(value) if is_float else value)
    found = {name: (x.start, x.shape) for name, x in header.tensors.items()}
    assert found == {x.name: (x.data_offset, x.data.shape) for x in reader.tensors}


def test_a_file_that_is_cut_or_damaged_anywhere_opens_or_gets_a_clear_error(llama):
    chance, start = random.Random(0), gguf.GGUFReader("model.gguf").data_offset
    for number, size in enumerate(
        [0, 3, 20, start, len(llama) - 40, *chance.sample(range(start), 20)]
    ):
        Path(name := f"cut-{number}.gguf").write_bytes(llama[:size])
        with pytest.raises(InputError, match=r"cut short|no GGUF file"):
            opened(name)
    refused = 0
    for number in range(80):
        content = bytearray(llama)
        content[chance.choice([chance.randrange(800), start - chance.randrange(1500)])] ^= (
            1 << number % 8
        )
        Path(name := f"damaged-{number}.gguf").write_bytes(content)
        try:
            whole(opened(name), WORDS), load_tokenizer(name)
        except InputError:
            refused += 1
    assert refused > 40


def test_a_split_file_needs_all_its_parts(llama):
    Path("parts").mkdir()
    rewrite("parts/m.gguf", split_max_tensors=8)
    expected = whole(opened(), name := f"{BLOCKS}.1.linear2.weight")
    for location in ("parts", "parts/m-00001-of-00003.gguf", "parts/m-00003-of-00003.gguf"):
        np.testing.assert_array_equal(whole(opened(location), name), expected)
    shutil.move("parts/m-00001-of-00003.gguf", "alone.gguf")
    with pytest.raises(InputError, match=r"holds no m-00001-of-00003\.gguf"):
        opened("parts")
    with pytest.raises(InputError, match="is part 1 of 3"):
        opened("alone.gguf")


def test_one_file_of_a_repository_is_chosen_and_only_that_is_downloaded(llama):
    Path("repository/Q8_0").mkdir(parents=True)
    for name in ("m-Q6_K.gguf", "m-Q6_K_L.gguf", "mmproj-Q6_K.gguf", "mtp-m-Q6_K.gguf"):
        Path("repository", name).write_bytes(llama)
    rewrite("repository/Q8_0/m-Q8_0.gguf", split_max_tensors=12)
    Path("repository/config.json").write_text('{"model_type": "llama"}')
    with serving_hub() as hub:
        hub.publish("repository")
        with pytest.raises(InputError, match=r"several GGUF files.*org/open:NAME.*m-Q6_K_L"):
            opened("org/open")
        with pytest.raises(InputError, match="no GGUF file named Q2_K"):
            opened("org/open:Q2_K")
        assert fleetx.load_model("org/open:q6_k").engine.tokenizer.vocab_size == 257
        assert [path.name for path in Path("hub").rglob("*.gguf")] == ["m-Q6_K.gguf"]
        assert len(opened("org/open:Q8_0").files) == 2
        assert find_gguf("org/open:m-Q6_K_L.gguf")[0].name == "m-Q6_K_L.gguf"
    assert find_gguf("repository:Q6_K_L") == [Path("repository/m-Q6_K_L.gguf")]
    with pytest.raises(InputError, match=r"absent\.gguf does not exist"):
        opened("absent.gguf")


@pytest.mark.parametrize(
    ("name", "to", "dtype"),
    [
        *(("llama", to, "float32") for to in ("hf", "paddlenlp")),
        ("gpt_oss plain", "hf", "float16"),
        ("mistral without a window", "gguf", "q4_0"),
    ],
)
def test_small_pieces_make_the_same_files(name, to, dtype, monkeypatch):
    def content(folder):
        target = f"{folder}/model"  # the model is called after it
        fleetx.convert("hf", target, to, tokenizer="bytes", dtype=dtype, allow_differences=True)
        return [x.read_bytes() for x in sorted(Path(target).glob("*")) or [Path(target)]]

    save(name, wide=True)
    expected = content("at once")
    monkeypatch.setattr(foreign, "PIECE_VALUES", 700)
    assert content("in pieces") == expected
