"""Modules whose ranks use different layers, and the number of collectives in a step."""

import json
from collections import Counter

import pytest

from fleetx.verification.ranks import JobFailedError
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import MODES

pytestmark = pytest.mark.layouts

STAGES = ["dp", "sharding-1", "sharding-2", "sharding-3"]
SOUND = [
    (module, mode, trap)
    for module in ("Stock", "Own", "Shared")
    for mode in STAGES
    for trap in (None, "a_late_bucket_for_each_layer")
    if not (module == "Own" and mode == "sharding-3" and trap)
]
MODELS = {
    "2 blocks": ["Model.num_layers=2"],
    "6 blocks": ["Model.num_layers=6"],
    "6 unfused blocks": ["Model={num_layers: 6, fuse_attn_qkv: false}"],
}


def branching(module, mode=None, trap=None):
    keys = [f"Model.module=tests.parallel.branching.{module}", "Global.micro_batch_size=1"]
    keys += ["Optimizer.epsilon=1e-4", *MODES.get(mode, [])]
    return Case(f"{module} {mode} {trap}", keys, trap=trap)


def counting(model, mode, trap="counts_collectives"):
    keys = ["Engine.max_steps=2", "Global.micro_batch_size=1", *MODELS[model], *MODES[mode]]
    return Case(f"{model} {mode} {trap}", keys, trap=trap, command="train")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    run_cases(1, [branching(module) for module in ("Stock", "Own", "Shared")], folder)
    counted = [counting(model, mode) for model in MODELS for mode in STAGES]
    counted += [
        counting("6 blocks", mode, "counts_collectives_of_small_buckets") for mode in STAGES
    ]
    run_cases(2, [*(branching(*case) for case in SOUND), *counted], folder)
    return folder


@pytest.mark.parametrize(("module", "mode", "trap"), SOUND)
def test_irregular_passes_make_the_run_of_one_process(folder, module, mode, trap):
    assert_same_run(folder / branching(module, mode, trap).out, folder / branching(module).out)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("Own", r"this rank came to \d\.weight, and another rank did not; set .*stage to 2"),
        ("Late", r"this pass came to .*, where the first came to .*; set .*stage to 2"),
        ("Outside", r"0\.weight is used outside its layer"),
    ],
)
def test_zero_3_refuses_what_it_cannot_gather(module, message):
    with pytest.raises(JobFailedError, match=message):
        run_cases(2, [branching(module, "sharding-3", "a_late_bucket_for_each_layer")])


def collectives(folder, *case):
    return Counter(json.loads((folder / counting(*case).out / "collectives.json").read_text()))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        # One all-reduce is of the loss, the count and the norm. Under ZeRO one is of the vectors.
        ("dp", {"all_reduce": 2}),
        ("sharding-1", {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1}),
        ("sharding-2", {"all_reduce": 2, "reduce_scatter": 2, "all_gather": 1}),  # two passes
    ],
)
def test_a_model_that_fits_one_bucket_takes_one_collective(folder, mode, expected):
    for model in MODELS:
        assert collectives(folder, model, mode) == expected


@pytest.mark.parametrize("mode", STAGES[:3])
def test_collectives_grow_with_the_buckets(folder, mode):
    """With small buckets there are seven: the embeddings, and each block."""
    one, seven = (
        collectives(folder, "6 blocks", mode, f"counts_collectives{x}")
        for x in ("", "_of_small_buckets")
    )
    each = {"dp": 1, "sharding-1": 2, "sharding-2": 3}[mode]
    assert seven.total() == one.total() + 6 * each


def test_zero_3_gathers_a_block_at_a_time(folder):
    two, six, unfused = (collectives(folder, model, "sharding-3") for model in MODELS)
    assert six - two == {"all_gather": 4 * 2 * 2, "reduce_scatter": 4 * 2}  # in each of two passes
    assert unfused == six
