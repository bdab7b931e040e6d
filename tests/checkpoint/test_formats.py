"""Other systems' weight files. The ones read here are built from transformers' tensors."""

import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import huggingface, pickles
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from tests.helpers import assert_same_bits, our_logits, run_command, tensors
from tests.peers import random_gpt2, their_logits

TOKENS = b"\0To be, or not\xff"
HEADS = "Model.num_attention_heads=4"
WORDS = "gpt.embeddings.word_embeddings.weight"


@pytest.fixture
def peer():
    return random_gpt2()


def paddle_state(peer, fused=True):
    """The peer's tensors as PaddleFleetX names and orders them."""
    theirs = {name: x.numpy() for name, x in peer.transformer.state_dict().items()}
    state = {WORDS: theirs["wte.weight"]}
    state["gpt.embeddings.position_embeddings.weight"] = theirs["wpe.weight"]
    for kind in ("weight", "bias"):
        state[f"gpt.decoder.norm.{kind}"] = theirs[f"ln_f.{kind}"]
        for layer in range(peer.config.n_layer):
            block = {"norm1": "ln_1", "norm2": "ln_2", "linear1": "mlp.c_fc"}
            block |= {"linear2": "mlp.c_proj", "self_attn.out_proj": "attn.c_proj"}
            block = {name: theirs[f"h.{layer}.{their}.{kind}"] for name, their in block.items()}
            q, k, v = np.split(theirs[f"h.{layer}.attn.c_attn.{kind}"], 3, -1)
            if fused:
                heads = zip(*(np.split(x, peer.config.n_head, -1) for x in (q, k, v)), strict=True)
                block["self_attn.qkv_proj"] = np.concatenate(sum(heads, ()), -1)
            else:
                block |= {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
            state |= {f"gpt.decoder.layers.{layer}.{n}.{kind}": x for n, x in block.items()}
    return state


def save(state, path, **options):
    paddle.save(
        {name: paddle.to_tensor(x.copy()) for name, x in state.items()}, str(path), **options
    )


def assert_same_model(peer, weights, *overrides):
    found = our_logits(weights, TOKENS, *overrides)
    np.testing.assert_allclose(found, their_logits(peer, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("stored_fused", [True, False])
def test_a_pdparams_file_loads_fused_or_not(peer, stored_fused, fused, logged):
    save(paddle_state(peer, stored_fused), "model.pdparams", protocol=4 if fused else 2)
    assert_same_model(peer, "model", HEADS, f"Model.fuse_attn_qkv={fused}")
    assert ("fused QKV to " in logged.text) == (stored_fused != fused)


def write_rank_folders(state, mp, stages, interleaved=False):
    """As PaddleFleetX saves a model of two layers."""
    for rank, stage in np.ndindex(mp, stages):
        own = {}
        for name, values in state.items():
            if any(f".{x}." in name for x in ("qkv_proj", "q_proj", "k_proj", "v_proj", "linear1")):
                values = np.split(values, mp, -1)[rank]
            elif name.endswith((WORDS, "out_proj.weight", "linear2.weight")):
                values = np.split(values, mp, 0)[rank]
            _, group, part, rest = name.split(".", 3)
            if stages == 1:
                own[name] = values
            elif group == "embeddings":
                stale = stage > 0 and part == "position_embeddings"
                own[f"shared_layers.embed.{part}.{rest}"] = 0 * values if stale else values
            elif part == "norm" and stage == 1:
                own[f"2.1.{rest}" if interleaved else f"3.{rest}"] = values
            elif rest.startswith(f"{stage}."):
                number = ["0.1", "2.0"][stage] if interleaved else stage + 1
                own[f"{number}{rest[1:]}"] = values
        save(own, f"run/epoch_0_step_10/mp_{rank:02}_sharding_00_pp_{stage:02}/model.pdparams")
    Path("run/epoch_0_step_9").mkdir()


@pytest.mark.parametrize(
    ("mp", "stages", "fused", "interleaved"),
    [(2, 1, True, False), (1, 2, True, False), (4, 2, False, False), (2, 2, True, True)],
)
def test_rank_folders_are_merged_and_lose_their_padding(
    peer, mp, stages, fused, interleaved, logged
):
    state = paddle_state(peer, fused)
    state[WORDS] = np.concatenate([state[WORDS], np.ones((255, 24), np.float32)])
    write_rank_folders(state, mp, stages, interleaved)
    assert_same_model(peer, "run", HEADS, "Model.vocab_size=257")
    assert "512 embedding rows cut to 257 tokens, 257 tokens padded to 384 rows" in logged.text


def test_a_missing_rank_folder_is_named():
    write_rank_folders(paddle_state(random_gpt2(vocab_size=258)), 2, 2)
    Path("run/epoch_0_step_10/mp_01_sharding_00_pp_00").rename("lost")
    with pytest.raises(InputError, match="lacks the folder mp_01_sharding_00_pp_00"):
        our_logits("run/epoch_0_step_10", TOKENS, HEADS)


@pytest.mark.parametrize("qkv", ["fused", "unfused"])
def test_paddle_reads_the_pdparams_that_convert_writes(peer, qkv):
    fleetx.convert("hf", "model.pdparams", "pdparams", qkv=qkv)
    found = {name: x.numpy() for name, x in paddle.load("model.pdparams").items()}
    assert_same_bits(found, paddle_state(peer, qkv == "fused"))


def test_every_format_in_turn_keeps_every_bit(monkeypatch):
    peer = random_gpt2(n_positions=2048)  # large enough to be mapped, not read
    peer.transformer.ln_f.weight[0] = 1.0
    peer.to(torch.bfloat16).save_pretrained("hf")
    source = "hf"
    for to, qkv in [("paddlenlp", "unfused"), ("pdparams", None), ("fleetx", None), ("gptc", None)]:
        fleetx.convert(source, to, to, qkv=qkv, heads=4)
        source = to
    assert tensors("fleetx")["gpt.decoder.norm.weight"][0] == 1.0
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 36000)
    fleetx.convert(source, "back", "hf")
    assert len(list(Path("back").glob("model-*.safetensors"))) > 1
    back = transformers.AutoModelForCausalLM.from_pretrained("back").state_dict()
    assert all(torch.equal(back[name], x.float()) for name, x in peer.state_dict().items())


def test_paddles_bfloat16_is_read_as_such(peer, logged):
    state = paddle_state(peer.to(torch.bfloat16).float())
    short = {name: (x.view(np.uint32) >> 16).astype(np.uint16) for name, x in state.items()}
    Path("model.pdparams").write_bytes(pickle.dumps(short, protocol=5))
    assert_same_model(peer, "model.pdparams", HEADS)
    fleetx.convert("model.pdparams", "back", "hf", heads=peer.config.n_head)
    assert "bfloat16 to float32" in logged.text


def test_the_tokenizer_travels_with_the_weights(peer):
    fleetx.convert("hf", "ours", "fleetx", tokenizer="bytes")
    fleetx.convert("ours", "theirs", "hf")
    text = "".join(map(chr, range(300))) + " 你好 🙂"
    tokenizer = transformers.AutoTokenizer.from_pretrained("theirs")
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.eos_token_id == 256
    assert isinstance(load_tokenizer("theirs"), ByteTokenizer)


def test_rows_added_for_another_system_get_the_mean_logit(peer):
    fleetx.convert("hf", "padded", "hf", vocab_size=384)
    logits = their_logits(transformers.GPT2LMHeadModel.from_pretrained("padded"), TOKENS)
    torch.testing.assert_close(logits[:, :257], their_logits(peer, TOKENS))
    torch.testing.assert_close(logits[:, 383], logits[:, :257].mean(1))
    fleetx.convert("padded", "cut", "hf", vocab_size=257)
    assert_same_bits(load_file("cut/model.safetensors"), load_file("hf/model.safetensors"))


def test_gptc_is_rewritten_byte_for_byte(public_data):
    original = public_data / "gptc/model.bin"
    done = run_command("convert", original, "direct.bin", "--to", "gptc")
    assert (done.returncode, done.stdout) == (0, "wrote direct.bin\n")
    fleetx.convert(original, "ours", "fleetx")
    fleetx.convert("ours", "indirect.bin", "gptc")
    assert (
        Path("direct.bin").read_bytes()
        == Path("indirect.bin").read_bytes()
        == original.read_bytes()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("gpt.decoder.norm.bias"), r"lacks the tensor gpt\.decoder\.norm\.bias"),
        (lambda s: s.update(extra=np.ones(2)), "holds extra, for which"),
        (
            lambda s: s.update({"gpt.decoder.norm.bias": np.ones(9)}),
            r"norm\.bias has the shape \[9",
        ),
        (lambda s: s.update({"gpt.decoder.norm.bias": np.arange(24)}), "holds int64 values"),
        (lambda s: s.update({"lm_head.weight": -s[WORDS]}), "differs from the embedding"),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_written(peer, change, message):
    change(state := paddle_state(peer))
    save(state, "model.pdparams")
    with pytest.raises(InputError, match=message):
        fleetx.convert("model.pdparams", "target", "hf", heads=4)
    assert sorted(path.name for path in Path().iterdir()) == ["hf", "model.pdparams"]


def test_requests_that_cannot_be_met_are_refused(peer):
    fleetx.convert("hf", "model.pdparams", "pdparams")
    random_gpt2("narrow", n_inner=8)
    for arguments, options, message in [
        (("model.pdparams", "x", "hf"), {}, "number of attention heads"),
        (("model.pdparams", "x", "hf"), {"heads": 5}, "5 heads do not divide"),
        (("hf", "model.pdparams", "pdparams"), {}, "exists; remove it"),
        (("hf", "x", "gptc"), {"qkv": "unfused"}, "only fused"),
        (("narrow", "x", "gptc"), {}, "four times as wide"),
        (("hf", "x", "hf"), {"tokenizer": "bytes", "vocab_size": 200}, "has 257 tokens"),
        (("hf/model.safetensors", "x", "hf"), {}, "name the folder"),
    ]:
        with pytest.raises(InputError, match=message):
            fleetx.convert(*arguments, **options)
    with pytest.raises(InputError, match=r"set Model\.num_attention_heads"):
        our_logits("model.pdparams", TOKENS)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("value", [Touches(), np.array([Touches()]), np.array(["text"])])
def test_a_pickle_yields_only_arrays_of_numbers(value):
    Path("model.pdparams").write_bytes(pickle.dumps({"w": value}))
    with pytest.raises(InputError, match=r"only arrays are read|which is no number"):
        pickles.read_pickled_arrays(Path("model.pdparams"))
    assert not Path("touched").exists()


def test_arrays_that_paddle_cut_into_slices_are_joined():
    values = np.arange(6, dtype=">f4")
    cut = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}}
    cut |= {"w@@.0": values[:4], "w@@.1": values[4:], "t": values.reshape(2, 3).T}
    Path("model.pdparams").write_bytes(pickle.dumps(cut, protocol=2))
    found = pickles.read_pickled_arrays(Path("model.pdparams"))
    assert {name: x[()].tolist() for name, x in found.items()} == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "t": [[0, 3], [1, 4], [2, 5]],
    }


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    random_gpt2(folder / "hf", vocab_size=3, n_positions=2, n_embd=2, n_layer=1, n_head=1)
    for to in ("pdparams", "gptc"):
        fleetx.convert(folder / "hf", folder / to, to)
    return folder


@pytest.mark.parametrize("name", ["pdparams", "gptc"])
@given(st.floats(0, 0.999), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_read_or_refused_clearly(small_files, name, place, byte, is_cut):
    data = bytearray((small_files / name).read_bytes())
    at = int(place**2 * len(data))
    data[at : None if is_cut else at + 1] = b"" if is_cut else bytes([byte])
    damaged, target = small_files / "damaged", small_files / "target"
    damaged.write_bytes(data)
    target.unlink(missing_ok=True)
    try:
        fleetx.convert(damaged, target, name, heads=1)
    except InputError as error:
        assert "damaged" in str(error)
    else:
        assert not is_cut
        assert target.stat().st_size == len(data)
