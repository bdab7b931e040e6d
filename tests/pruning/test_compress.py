"""PaddleFleetX's `Compress.Prune`, against transformers with the weakest parts zeroed."""

from pathlib import Path

import pytest
import torch

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import foreign, pdparams
from fleetx.checkpoint.formats.pickles import write_pickled_arrays
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.cli import main
from fleetx.distributed.control.plane import ControlPlane
from tests.chats import DPO, prepare_chats
from tests.helpers import (
    assert_same_bits,
    column,
    our_logits,
    relative_error,
    small_config,
    tensors,
    train,
)
from tests.peers import random_gpt2, random_model, their_logits

TOKENS = list(b"To be, or not to")
# As in their files, the keys have the sizes before pruning.
SIZES = "Model={hidden_size: 24, num_attention_heads: 4, ffn_hidden_size: 96}"
PRUNE = "Compress.Prune={enable: True, cal_sens: False, criterion: l1_norm, ratio: 0.25}"
RUN = [SIZES, PRUNE, "Compress.pretrained=hf"]
LINEAR2 = "gpt.decoder.layers.1.linear2.weight"


@pytest.mark.parametrize("power", [1, 2])
def test_the_heads_and_channels_with_the_smallest_norms_go(power):
    peer = random_gpt2()
    for block in peer.transformer.h:
        heads = block.attn.c_attn.weight.reshape(24, 3, 4, 6).abs().pow(power).sum((0, 1, 3))
        block.attn.c_proj.weight.view(4, 6, 24)[heads.argmin()] = 0
        channels = torch.linalg.vector_norm(block.mlp.c_fc.weight, power, dim=0)
        block.mlp.c_proj.weight[channels.argsort()[:24]] = 0
    found = our_logits(
        "hf", TOKENS, f"Prune={{enable: true, criterion: l{power}_norm, ratio: .25}}"
    )
    assert relative_error(found, their_logits(peer, TOKENS)) < 1e-5


def test_a_pruned_run_starts_from_those_weights_and_resumes_with_the_same_bits():
    random_gpt2()
    run = *RUN, "Data.Train.dataset.split=[8, 2, 0]", "Engine.eval_iters=-1"
    train(*run, out="whole")
    train(*run, "Engine.max_steps=3")
    start = fleetx.evaluate(small_config(*run, out="none"))
    Path("hf").rename("gone")
    train("Engine.max_steps=6", config="out/config.yaml")
    assert_same_bits(tensors(), tensors("whole"))
    assert tensors()[LINEAR2].shape == (72, 24)
    assert column("loss", split="eval")[0] == pytest.approx(start["loss"], rel=1e-5)
    with pytest.raises(InputError, match="criterion"):
        train("Compress.Prune.criterion=l2_norm", "Engine.max_steps=7", config="out/config.yaml")


def test_every_command_takes_the_run_and_none_prunes_it_again():
    random_gpt2()
    train(*RUN, "Engine.max_steps=2")
    expected = our_logits("out", TOKENS)
    assert (our_logits("out", TOKENS, PRUNE) == expected).all()
    greedy = "Generation={decode_strategy: greedy_search, max_dec_len: 4}"
    config = small_config(SIZES, PRUNE, greedy, "Engine.save_load.ckpt_dir=out", out="later")
    fleetx.export(config)
    (exported,), (live,) = fleetx.infer(config, ["To"]), fleetx.generate(config, ["To"])
    assert exported.token_ids == live.token_ids
    with pytest.raises(InputError, match=r"ratio is 0\.5, but .* was pruned by 0\.25"):
        our_logits("out", TOKENS, PRUNE, "Compress.Prune.ratio=0.5")

    fleetx.convert("out", "copy", "fleetx")
    assert (our_logits("copy", TOKENS) == expected).all()
    for to in ("hf", "gguf", "pdparams", "paddlenlp", "gptc"):
        with pytest.raises(InputError, match=r"heads of 6|head_dim"):
            fleetx.convert("out", "refused", to)
    # PaddleFleetX's own file of such a run
    model = open_pretrained("out", ControlPlane())
    write_pickled_arrays(Path("model.pdparams"), foreign.to_arrays(model, pdparams.NAMINGS[True]))
    assert (our_logits("model.pdparams", TOKENS, SIZES, PRUNE) == expected).all()


def test_plan_and_a_run_from_scratch_have_the_pruned_sizes(capsys):
    train(PRUNE, "Engine.max_steps=1")
    assert tensors()["gpt.decoder.layers.0.self_attn.qkv_proj.weight"].shape == (32, 3, 3, 8)
    with pytest.raises(InputError, match="does not divide the 3 attention heads"):
        small_config(PRUNE, "Distributed.mp_degree=2", ranks=2)
    assert main(["plan", "-c", "gpt_345M", "-o", "Compress.Prune.enable=true"]) == 0
    assert "317" in capsys.readouterr().out.split()[0]  # of 355M, less 24 x 12 x 1024 ** 2 / 8


def test_dpo_has_the_pruned_model_as_its_reference():
    prepare_chats()
    train(*DPO, PRUNE, "Compress.Prune.ratio=0.5", "Engine.max_steps=1")
    assert column("loss")[0] == pytest.approx(0.693147, abs=1e-4)
    alone, with_keys = (fleetx.evaluate(x, "pairs.jsonl") for x in ("out", "out/config.yaml"))
    assert alone["loss"] == pytest.approx(with_keys["loss"]) and alone["loss"] < 0.69
    fleetx.convert("out", "small", "hf")
    assert open_pretrained("small", ControlPlane()).spec.key_value_heads == 1


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("llama", "Model.lora.rank=2", "would change the adapter's base"),
        ("mixtral", "Global.seed=1", "the experts of Mixtral cannot be pruned"),
        ("llama", "Compress.Prune.cal_sens=true", "sensitivity, which is not supported"),
        ("llama", "Compress.Prune.ratio=1", "Compress.Prune.ratio"),
    ],
)
def test_what_it_cannot_do_is_refused(kind, key, message):
    random_model(kind)
    with pytest.raises(InputError, match=message):
        train(PRUNE, "Model.pretrained=hf", key)
