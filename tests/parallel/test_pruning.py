"""`prune` and `Compress.Prune` on two ranks against one process."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.helpers import TEXT, relative_error
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.peers import random_gpt2, random_model

pytestmark = pytest.mark.layouts

LAYOUTS = {"dp": "Distributed.dp_degree=2", "mp": "Distributed.mp_degree=2"}
TRAINING = {
    "mp": LAYOUTS["mp"],
    "pp": "Distributed.pp_degree=2",
    "zero": "Distributed.sharding={sharding_degree: 2, sharding_stage: 3}",
}


def test_two_ranks_prune_and_train_as_one_process():
    random_gpt2("gpt2", n_head=6)
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 3}
    random_model("olmo2", head_dim=4, **sizes)
    Path("text.txt").write_text(TEXT)

    def pruning(name, *layout):
        keys = ["Model={pretrained: hf, tokenizer: bytes}", *layout]
        sizes = {"ffn_hidden_size": 20, "num_key_value_heads": 2, "hidden_size": 16}
        options = sizes | {"num_layers": 2, "samples": 11}
        return Case(f"pruned-{name}", keys, "gpt_base", command="prune", options=options)

    def training(name, *layout):
        keys = ["Compress={pretrained: gpt2, Prune: {enable: true, ratio: 0.333}}", *layout]
        return Case(f"trained-{name}", [*keys, "Engine.max_steps=3", "Global.micro_batch_size=1"])

    pruned, trained = (
        [make(*x) for x in layouts.items()]
        for make, layouts in ((pruning, LAYOUTS), (training, TRAINING))
    )
    run_cases(2, [*pruned, *trained])
    for case in (reference := pruning("one"), training("one")):
        case.run()
    expected = load_file("pruned-one/model.safetensors")
    for case in pruned:
        for name, values in load_file(f"{case.out}/model.safetensors").items():
            assert relative_error(values, expected[name]) < 1e-5, (case.out, name)
        for found, figures in zip(case.results(), reference.results(), strict=True):
            assert found == pytest.approx(figures, rel=1e-4)
    for case in trained:
        assert_same_run(case.out, "trained-one")
