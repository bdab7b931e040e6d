"""Every mode and each pair of modes against one process."""

import json
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import transformers

import fleetx
from fleetx.verification.ranks import JobFailedError
from fleetx.verification.trial import LEAST_EPSILON
from tests.helpers import TEXT, column, our_logits, records, tensors
from tests.parallel.jobs import Case, assert_same_losses, assert_same_run, run_cases
from tests.peers import their_logits

# Dropout is on, clipping is active, counts are uneven, and no pipeline divides the layers evenly.
RUN = [
    "Model={module: tests.parallel.modules.Uneven, num_layers: 3, vocab_size_divisible_unit: 7}",
    "Global={global_batch_size: 4, micro_batch_size: 1}",
    f"Optimizer.epsilon={LEAST_EPSILON}",
    "Engine={max_steps: 5, eval_freq: 5, eval_iters: 1, test_iters: 0}",
    "Data={Train: {dataset: {split: [9, 1, 0]}}, Eval: {sampler: {batch_size: 5}}}",
]
DEEP = [*RUN, "Model.num_layers=9", "Global.global_batch_size=8"]
# 11 samples: an epoch's last batch has 3, which neither two ranks nor micro-batches of 2 share.
EPOCHS = [
    *RUN,
    "Engine={run_mode: epoch, num_train_epochs: 1.5, max_steps: -1, eval_freq: 1}",
    "Global={global_batch_size: 8, micro_batch_size: 2}",
    "Data.Train.dataset.split=[42, 958, 0]",
]
DEEP_EPOCHS = [*EPOCHS, "Model.num_layers=9"]
REFERENCES = {"one": RUN, "deep": DEEP, "epochs": EPOCHS, "deep epochs": DEEP_EPOCHS}
REFERENCES["deep 9"] = [*DEEP, "Global.global_batch_size=9"]
# Two queries to a key head, QK norm, biases, a window in two blocks, and an untied head.
GROUPED = [
    "Model={architecture: qwen3, num_key_value_heads: 2, head_dim: 6, attention_bias: true}",
    "Model={sliding_window: 5, full_attention_layers: [1], ffn_hidden_size: 40}",
    "Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}",
]
ONE_KEY = [*GROUPED, "Model.num_key_value_heads=1"]
REFERENCES |= {"grouped": [*RUN, *GROUPED], "one key": [*RUN, *ONE_KEY]}
REFERENCES["documents"] = [
    *RUN,
    "Model={architecture: llama, num_key_value_heads: 2, tie_word_embeddings: true}",
    "Model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}",
    "Data.Train.dataset={input_dir: lines.jsonl, mask_documents: true}",
]

MODES = {
    "dp": ["Distributed.dp_degree=2"],
    "mp": ["Distributed.mp_degree=2"],
    "mp-sequence": ["Distributed.mp_degree=2", "Model.sequence_parallel=true"],
    "sep": ["Distributed.sep_degree=2"],
    "pp": ["Distributed.pp_degree=2"],
    **{
        f"sharding-{stage}": [
            f"Distributed.sharding={{sharding_degree: 2, sharding_stage: {stage}}}"
        ]
        for stage in (1, 2, 3)
    },
}
INTERLEAVED = ["Distributed.pp_degree=4", "Model.virtual_pp_degree=2"]
OPTIONS = [
    [],
    ["Model={use_recompute: true, recompute_granularity: full}"],
    ["Model.fuse_attn_qkv=false", "Global.micro_batch_size=2"],
    ["Model={use_recompute: true, recompute_granularity: full_attn}"],
    ["Model={use_recompute: true, recompute_granularity: core_attn}"],
]
SLOW = "interleaved x "  # these take a launch of their own
LAYOUTS = {}  # name: ranks, the reference's name, the case


def add(name, ranks, *overrides, reference="one", trap=None):
    flat = [override for group in (REFERENCES[reference], *overrides) for override in group]
    LAYOUTS[name] = ranks, reference, Case(name, flat, trap=trap)


for mode, overrides in MODES.items():
    add(mode, 2, overrides)
    add(f"{mode}, recomputed", 2, overrides, OPTIONS[1])
    add(f"{mode}, stock ops", 2, overrides, OPTIONS[2], trap="gpu_ops_without_host_waits")
    add(f"{mode}, short batches", 2, overrides, reference="epochs")
PAIRS = [(a, b) for a, b in combinations(MODES, 2) if a.split("-")[0] != b.split("-")[0]]
for number, (a, b) in enumerate(PAIRS):
    options = OPTIONS[number % len(OPTIONS)]
    micro = ["Global.micro_batch_size=1"] if a == "dp" and "sharding" in b else []
    add(f"{a} x {b}", 4, MODES[a], MODES[b], options, micro)
add(
    "mp 4, one rank all padding", 4, ["Distributed.mp_degree=4", "Model.vocab_size_divisible_unit="]
)
for number, (mode, overrides) in enumerate(MODES.items()):
    add(f"{mode}, grouped queries", 2, overrides, OPTIONS[number % 5], reference="grouped")
    add(f"{mode}, masked documents", 2, overrides, reference="documents")
for mode in ("mp", "mp-sequence", "sep"):
    add(f"{mode}, one key head", 2, MODES[mode], reference="one key")
    trap = "gpu_ops_without_host_waits"
    add(
        f"{mode}, one key head, stock ops",
        2,
        MODES[mode],
        OPTIONS[2],
        reference="one key",
        trap=trap,
    )
add("mp 4, two key heads", 4, ["Distributed.mp_degree=4"], OPTIONS[3], reference="grouped")
add("sep 4, two key heads", 4, ["Distributed.sep_degree=4"], OPTIONS[4], reference="grouped")
for mode in ("sep", "pp", "sharding-1", "sharding-3"):
    add(
        f"mp-sequence x {mode}, one key head",
        4,
        MODES["mp-sequence"],
        MODES[mode],
        reference="one key",
    )
add("sharding 4", 4, ["Distributed.sharding={sharding_degree: 4, sharding_stage: 3}"])
add("pp 4", 4, ["Distributed.pp_degree=4"], reference="deep")
add("interleaved", 4, INTERLEAVED, OPTIONS[1], reference="deep")
add("interleaved, 9 passes", 4, INTERLEAVED, reference="deep 9")
add("interleaved, short batches", 4, INTERLEAVED, reference="deep epochs")
add("dp x mp-sequence x pp", 8, MODES["dp"], MODES["mp-sequence"], MODES["pp"])
add("sharding-3 x sep x mp-sequence", 8, MODES["sharding-3"], MODES["sep"], MODES["mp-sequence"])
for mode in (mode for mode in MODES if mode != "pp"):
    add(f"{SLOW}{mode}", 8, INTERLEAVED, MODES[mode], reference="deep")
NO_OVERLAP = ["Distributed.sharding={reduce_overlap: false, broadcast_overlap: false}"]
for mode in ("dp", "sep", "mp", "mp-sequence", "sharding-1", "sharding-2", "sharding-3"):
    add(f"{mode}, late collectives", 2, MODES[mode], trap="late_collectives")
for mode in ("dp", "sharding-1", "sharding-2", "sharding-3"):
    add(f"{mode}, no overlap", 2, MODES[mode], NO_OVERLAP, trap="late_collectives")
    both = MODES[mode], MODES["pp"], OPTIONS[1]
    add(f"{mode} x pp, late collectives", 4, *both, reference="epochs", trap="late_collectives")
# Muon and the balance loss are on. With 16 experts for 16 tokens, some get none in every pass.
MOE = [
    *RUN,
    "Model={architecture: mixtral, num_key_value_heads: 2, ffn_hidden_size: 24}",
    "Model={moe_configs: {num_experts: 16}, hidden_dropout_prob: 0.1}",
    "Optimizer.name=Muon",
    "Engine.balance_loss_weight=0.1",
    "Global.global_batch_size=8",
]
REFERENCES["moe"], REFERENCES["moe epochs"] = MOE, [*MOE, *EPOCHS[len(RUN) :]]
# GPT-2's experts have biases.
REFERENCES["switch"] = [*RUN, "Model.moe_configs={num_experts: 4, top_k: 1}", "Optimizer.name=Muon"]
# In two stages, one has no experts: the first, or the last.
DENSE = [*MOE, "Model={architecture: qwen3_moe, head_dim: 8, dense_ffn_hidden_size: 56}"]
REFERENCES["dense first"] = [*DENSE, "Model={mlp_only_layers: [0, 1], moe_configs: {top_k: 2}}"]
REFERENCES["dense last"] = [*DENSE, "Model={mlp_only_layers: [0, 2], moe_configs: {top_k: 2}}"]
EP = ["Distributed.ep_degree=2"]
for size in (1, 2):
    micro = [f"Global.micro_batch_size={size}"]
    add(f"ep, micro-batch {size}", 2, EP, micro, reference="moe")
    for number, (mode, overrides) in enumerate(MODES.items()):
        option = OPTIONS[(number + 2 * size) % 5]
        both = EP, overrides * (mode != "dp"), option, micro
        add(f"ep x {mode}, micro-batch {size}", 4, *both, reference="moe")
for mode in ("mp", "sharding-1", "sharding-3"):
    add(f"{mode}, biased experts", 2, MODES[mode], EP * (mode != "mp"), reference="switch")
add("ep 4", 4, ["Distributed.ep_degree=4"], trap="no_kernels", reference="switch")
ZERO_3_OF_4 = ["Distributed.sharding={sharding_degree: 4, sharding_stage: 3}"]
add("ep within sharding 4", 4, ZERO_3_OF_4, EP, reference="moe", trap="late_collectives")
add("ep x pp, short batches", 4, EP, MODES["pp"], reference="moe epochs")
for place, mode in (("first", "dp"), ("last", "sharding-2")):
    add(
        f"ep x pp x {mode}, dense {place}",
        4,
        EP,
        MODES["pp"],
        MODES[mode],
        reference=f"dense {place}",
    )
add("ep x sharding-3, dense first", 2, EP, MODES["sharding-3"], reference="dense first")
add("mp-sequence, dense last", 2, MODES["mp-sequence"], OPTIONS[1], reference="dense last")
SOUND = [pytest.param(x, marks=pytest.mark.slow) if x.startswith(SLOW) else x for x in LAYOUTS]

add("trap 1", 2, MODES["pp"], trap="tied_weight_counts_twice")
add("trap 2", 4, MODES["pp"], MODES["mp-sequence"], trap="partial_sends_of_split_sequences")
add("trap 3", 2, MODES["mp-sequence"], trap="hooks_without_the_accumulation_count")
add("replicas", 2, MODES["mp-sequence"], ["Model.module=tests.parallel.modules.ShowsReplicas"])
OVERFLOWING = ["dp", "mp", "pp", "sharding-2"]
for mode in OVERFLOWING:
    module = ["Model.module=tests.parallel.modules.OverflowsOnOneRank"]
    module += ["Engine.save_load={save_steps: 1, keep_last: -1}"]
    add(f"overflow, {mode}", 2, MODES[mode], module)


def toy(name, module, *overrides):
    settings = ["Engine.max_steps=1", "Optimizer={name: SGD, lr: {learning_rate: 0}}"]
    LAYOUTS[name] = 2, "one", Case(name, [f"Model.module=tests.{module}", *settings, *overrides])


toy("counts", "toy_module.Weighted", "Global.global_batch_size=2")
toy("norms", "parallel.modules.KnownNorms", *MODES["mp"])
for size in (1, 2, 3, 8):
    settings = ["Engine.eval_iters=-1", f"Data.Eval.sampler.batch_size={size}"]
    toy(f"five by {size}", "parallel.modules.ScoresFive", *settings)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Returns a case's output folder and its reference's, after the launch that has the case."""
    folder = tmp_path_factory.mktemp("layouts")
    lines = (json.dumps({"text": line[: 3 + len(line) % 9]}) for line in TEXT.splitlines())
    (folder / "lines.jsonl").write_text("\n".join(lines))
    run_cases(1, [Case(name, overrides) for name, overrides in REFERENCES.items()], folder)

    @cache
    def fault_of_launch(ranks, is_slow):
        cases = [case for n, _, case in LAYOUTS.values() if n == ranks]
        try:
            run_cases(ranks, [x for x in cases if x.out.startswith(SLOW) == is_slow], folder)
        except JobFailedError as error:
            return str(error)

    def outputs(name):
        ranks, reference, _ = LAYOUTS[name]
        if fault := fault_of_launch(ranks, name.startswith(SLOW)):
            pytest.fail(fault, pytrace=False)
        return folder / name, folder / reference

    return outputs


def test_a_hybrid_of_zero_tensor_sequence_and_pipeline_parallelism_equals_one_process():
    """The main claim, and so the one layout that the default tests launch."""
    modes = [*MODES["sharding-2"], *MODES["mp-sequence"], *MODES["pp"]]
    run_cases(1, [Case("one", RUN)])
    run_cases(8, [Case("hybrid", [*RUN, *modes])])
    assert_same_run("hybrid", "one")


@pytest.mark.layouts
def test_the_references_clip_and_have_short_batches(ran):
    _, reference = ran("dp")
    assert min(column("grad_norm", reference)) > 0.5
    assert len(column("loss", reference)) == 5
    _, reference = ran("dp, short batches")
    assert column("epoch", reference) == pytest.approx([8 / 11, 1, 19 / 11])


@pytest.mark.layouts
@pytest.mark.parametrize("name", SOUND)
def test_a_layout_makes_the_run_of_one_process(ran, name):
    assert_same_run(*ran(name))


@pytest.mark.layouts
@pytest.mark.parametrize("name", ["trap 1", "trap 2", "trap 3"])
def test_the_comparison_catches_a_known_trap(ran, name):
    out, reference = ran(name)
    with pytest.raises(AssertionError, match="step=1, "):
        assert_same_run(out, reference)


@pytest.mark.layouts
@pytest.mark.parametrize("name", ["dp x mp-sequence x pp", "sharding-3 x sep x mp-sequence"])
def test_a_checkpoint_holds_each_value_once(ran, name):
    folder = ran(name)[0] / "checkpoints/step_00000005"
    files = list(folder.glob("*.safetensors"))
    header_bytes = sum(8 + int.from_bytes(file.read_bytes()[:8], "little") for file in files)
    stored_bytes = sum(file.stat().st_size for file in files) - header_bytes
    assert stored_bytes == sum(values.nbytes for values in tensors(ran(name)[1]).values())


@pytest.mark.layouts
def test_a_model_trained_at_mp2_loads_in_transformers_and_unfused(ran):
    out, tokens = ran("mp")[0], b"7 green bottles"
    fleetx.convert(out, "hf", "hf")
    theirs = their_logits(transformers.AutoModelForCausalLM.from_pretrained("hf"), tokens)
    for fused in (True, False):
        ours = our_logits(out, tokens, f"Model.fuse_attn_qkv={fused}")
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.layouts
def test_replicas_stay_identical_under_sequence_parallelism(ran):
    out, reference = ran("replicas")
    first, second = (json.loads((out / f"replicas-{rank}.json").read_text()) for rank in (0, 1))
    assert any(first["gpt.decoder.norm.bias"])
    assert first == second
    assert_same_losses(out, reference)


@pytest.mark.layouts
@pytest.mark.parametrize("mode", OVERFLOWING)
def test_an_overflow_on_one_rank_skips_the_step_on_all(ran, mode):
    out, _ = ran(f"overflow, {mode}")
    assert column("found_inf", out) == [0, 1, 0, 0, 0]
    first, second, third = (tensors(out / f"checkpoints/step_0000000{n}") for n in (1, 2, 3))
    assert all((first[name] == second[name]).all() for name in first)
    assert all((second[name] != third[name]).any() for name in first)


@pytest.mark.layouts
def test_ranks_with_losses_4_and_0_0_0_have_the_mean_1(ran):
    (record,) = records(ran("counts")[0])
    assert (record["loss"], record["grad_norm"]) == (1, 1)


@pytest.mark.layouts
def test_shards_of_3_and_4_and_a_replica_of_12_have_the_norm_13(ran):
    assert column("grad_norm", ran("norms")[0]) == [13]


@pytest.mark.layouts
@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_five_examples_on_two_ranks_are_each_scored_once(ran, size):
    assert column("loss", ran(f"five by {size}")[0], "eval") == [pytest.approx(11111 / 5)]
