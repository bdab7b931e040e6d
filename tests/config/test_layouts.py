import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError, load_config
from fleetx.common.arithmetic import factorisations
from fleetx.config.parallel import KEYS, Degrees
from fleetx.config.transformer import transformer_spec
from tests.helpers import small_config, train


@pytest.mark.parametrize(
    ("name", "ranks", "billions", "degrees"),
    [
        ("gpt_1.3B", 8, 1.3, Degrees(dp=8)),
        ("gpt_6.7B", 16, 6.7, Degrees(sharding=16)),
        ("gpt_13B", 32, 12.8, Degrees(dp=2, sharding=8, mp=2)),
        ("gpt_175B", 1024, 174.6, Degrees(dp=8, mp=8, pp=16)),
        ("gpt_tiny_hybrid", 4, 0.0, Degrees(mp=2, pp=2)),
    ],
)
def test_the_shipped_layouts_load(name, ranks, billions, degrees):
    config = load_config(name, ["Model.vocab_size=50257"], ranks=ranks)
    assert Degrees.of(config) == degrees
    assert round(transformer_spec(config).parameter_count() / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (["Distributed.mp_degree=3"], 3, "mp_degree is 3, .* 4 attention heads; use 1, 2 or 4"),
        (["Distributed.mp_degree=4", "Model.ffn_hidden_size=6"], 4, "MLP's width; use 1 or 2"),
        (["Distributed={mp_degree: 4, sep_degree: 2}"], 8, "a rank's 1 attention heads"),
        (
            ["Distributed.sep_degree=2", "Data.Eval.dataset={input_dir: v, max_seq_len: 7}"],
            2,
            "eval length of 7",
        ),
        (["Distributed.pp_degree=4"], 4, "4 parts of only 2 layers. .* Distributed.pp_degree=2"),
        (["Distributed.mp_degree=2"], 1, r"2 ranks \(mp 2\), .* is: -o Distributed.mp_degree=1$"),
        (["Distributed.dp_degree=2"], 4, "but this launch has 4"),
        (["Distributed.mp_degree=7"], 7, "No layout of 7 ranks"),
        (
            ["Distributed.pp_degree=2", "Model={num_layers: 4, virtual_pp_degree: 2}"],
            2,
            "three or more stages. .* is: -o Model.virtual_pp_degree=1$",
        ),
        (
            ["Distributed.pp_degree=3", "Model={num_layers: 6, virtual_pp_degree: 2}"],
            3,
            "with 3, or at least 6, micro-batches per step, and there are 4",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused(overrides, ranks, message):
    with pytest.raises(InputError, match=message):
        small_config(*overrides, ranks=ranks)


@given(
    st.lists(st.sampled_from([1, 1, 2, 3, 4]), min_size=len(KEYS), max_size=len(KEYS)),
    st.sampled_from([1, 2, 4, 6, 8, 12, 16]),
    st.sampled_from(["", "Global.micro_batch_size=2", "Engine.accumulate_steps=3"]),
    st.booleans(),
)
def test_the_nearest_layout_works_and_keeps_the_batch(degrees, ranks, batch, sequence_parallel):
    overrides = [f"{key}={degree}" for key, degree in zip(KEYS.values(), degrees, strict=True)]
    overrides += ["Global.global_batch_size=864", "Model.num_layers=8", *filter(None, [batch])]
    overrides += [f"Model.sequence_parallel={sequence_parallel}"]
    overrides += ["Model.moe_configs.num_experts=4"] * (batch == "")
    try:
        config = small_config(*overrides, ranks=ranks)
    except InputError as error:
        nearest = re.search(r"The nearest layout for .* is: -o (.*)", str(error))[1]
        config = small_config(*overrides, *nearest.split(), ranks=ranks)
    assert Degrees.of(config).ranks == ranks
    assert config.global_.global_batch_size == 864


def test_factorisations_are_complete():
    assert sorted(factorisations(4, 2)) == [(1, 4), (2, 2), (4, 1)]
    assert len(set(factorisations(1024, 5))) == 1001  # 14 choose 4


def test_a_blank_dp_degree_takes_the_rest_and_a_pipeline_gets_passes():
    config = small_config("Distributed.pp_degree=2", "Global.global_batch_size=96", ranks=6)
    assert config.distributed.dp_degree == 3
    assert (config.global_.micro_batch_size, config.engine.accumulate_steps) == (4, 8)


def test_options_of_an_unused_mode_change_nothing():
    plain = train(out="plain").losses
    assert train("Model={sequence_parallel: true, virtual_pp_degree: 2}").losses == plain


def test_a_module_that_cannot_divide_its_model_is_refused():
    module = "Model.module=tests.toy_module.Weighted"
    with pytest.raises(InputError, match="cannot divide its model"):
        fleetx.train(small_config(module, "Distributed.mp_degree=2", ranks=2))


def test_a_configuration_for_other_ranks_is_refused():
    with pytest.raises(InputError, match="read for 2 ranks, but this launch has 1"):
        fleetx.train(small_config(ranks=2))
