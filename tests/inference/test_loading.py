"""Weights are created in the type in which they are used, and loaded a slice at a time."""

import gc
import weakref

import numpy as np
import paddle
import pytest
import torch
import transformers

import fleetx
from fleetx.checkpoint import loading
from fleetx.common import machine
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.pretraining.windows import TokenBatch
from fleetx.distributed.collectives import Group
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import held_as, packed_weights
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.engine.local_model import LocalModel
from fleetx.inference.engine import InferenceEngine
from fleetx.inference.frozen import FrozenModel
from fleetx.models.setup import set_up, set_up_trained
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.linear import matmul
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import native
from tests.helpers import our_logits, relative_error, small_config, train, trained_config
from tests.parallel.traps import float16_as_on_a_gpu
from tests.peers import random_model, their_logits

TOKENS = b"To be, or not to be"
BYTES = "Model.tokenizer=bytes"


def in_bfloat16(kind="llama", **sizes):
    random_model(kind, **sizes).bfloat16().save_pretrained("hf")
    return transformers.AutoModelForCausalLM.from_pretrained("hf", dtype=torch.float32)


def held_types(location, *keys):
    model = InferenceEngine(trained_config(location, BYTES, *keys), Layout()).model
    return {weight.weight_type for weight in packed_weights(model)}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_files_in_bfloat16_stay_so_and_give_the_bits_of_float32(kind):
    in_bfloat16(kind)
    assert held_types("hf") == {"bfloat16"}
    assert not held_types("hf", float32 := "Generation.weight_type=float32")
    assert our_logits("hf", TOKENS).tobytes() == our_logits("hf", TOKENS, float32).tobytes()
    keys, prompts = [BYTES, "Generation.max_dec_len=4"], ["To be", "or", "not to"]
    found = fleetx.generate(trained_config("hf", *keys), prompts)
    assert found == fleetx.generate(trained_config("hf", *keys, float32), prompts)


def test_what_bfloat16_would_round_stays_in_float32(monkeypatch):
    random_model(folder="wide")
    in_bfloat16()
    train("Model={pretrained: hf, lora: {rank: 2}}", "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    assert not (held_types("wide") or held_types("out") or held_types("adapter"))
    monkeypatch.setenv("FLEETX_KERNELS", "off")
    assert not held_types("hf")


@pytest.mark.parametrize(("outputs", "inputs"), [(5, 7), (70, 45), (147, 1101)])
def test_few_rows_have_the_bits_of_float32(outputs, inputs):
    values = torch.randn(outputs, inputs).bfloat16().float().numpy()
    (weight := PackedWeight("bfloat16", outputs, inputs, rounds_inputs=False)).write(values)
    plain, bias = paddle.to_tensor(values.T.copy()), paddle.randn([outputs])
    for rows in range(1, 19):
        x, sizes = paddle.randn([rows, inputs]), (rows, outputs, inputs)
        found, expected = (
            matmul(x, b, native.empty(rows, outputs), sizes, bias=bias) for b in (weight, plain)
        )
        assert found.numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("weight_type", ["float32", "bfloat16", "int4"])
def test_slices_give_the_weights_that_whole_tensors_give(weight_type, monkeypatch):
    peer = in_bfloat16(hidden_size=48, intermediate_size=100)
    key, sizes, read = f"Generation.weight_type={weight_type}", [], loading.read_shard
    whole = our_logits("hf", TOKENS, key)

    def counting(source, shard):
        sizes.append(shard.size)
        return read(source, shard)

    monkeypatch.setattr(loading, "read_shard", counting)
    monkeypatch.setattr(loading, "_SLICE", 1000)
    monkeypatch.setattr(loading, "_SLICE_OF_INPUTS", 1000)
    monkeypatch.setattr(loading, "thread_count", lambda: 3)
    assert our_logits("hf", TOKENS, key).tobytes() == whole.tobytes()
    assert max(sizes) <= 48 * 100  # half of the largest matrix
    if weight_type != "int4":
        assert relative_error(whole, their_logits(peer, TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("keys", "precision"),
    [
        ([], PrecisionPolicy(weights="float16", frozen_base="float16")),
        (["Model.lora.rank=2"], PrecisionPolicy(frozen_base="float16")),
    ],
)
def test_no_large_matrix_is_built_in_float32(keys, precision):
    random_model()
    setup = set_up(small_config("Model.pretrained=hf", *keys), ControlPlane(), False)
    with held_as(WeightTypes(precision)):
        model = setup.build(Layout())
    wide = {x.info.role for x in model.parameters() if x.dtype == paddle.float32}
    assert wide - {"adapter"} == {"norm"}


def test_a_model_that_is_only_evaluated_has_no_masters(monkeypatch):
    float16_as_on_a_gpu(monkeypatch)
    random_model()
    half = "Engine.mix_precision={enable: true, dtype: float16, level: O2}"
    config = small_config("Model.pretrained=hf", BYTES, half)
    trained, evaluated = (LocalModel(Pretrain(config, Layout()), updates=x) for x in (True, False))
    trained.initialize()
    evaluated.initialize()
    for with_master, alone in zip(trained.weights, evaluated.weights, strict=True):
        assert with_master.values.dtype == paddle.float32 and alone.copy is None
        assert alone.values.numpy().tobytes() == with_master.copy.numpy().tobytes()


@pytest.mark.parametrize(
    ("weight_type", "least", "most"), [(None, 0, 1e-5), ("int8", 1e-4, 0.05), ("int4", 1e-3, 0.3)]
)
def test_a_frozen_model_takes_any_weight_type(weight_type, least, most):
    peer, tokens = in_bfloat16(), np.array([list(TOKENS)])
    setup = set_up_trained(trained_config("hf", BYTES), ControlPlane(), classifier=False)
    model = FrozenModel(setup, Layout(), PrecisionPolicy(), weight_type)
    found = model.token_log_probs(TokenBatch(tokens[:, :-1], tokens[:, 1:])).numpy()
    log_probs = their_logits(peer, TOKENS).log_softmax(-1).numpy()
    expected = log_probs[np.arange(len(found)), tokens[0, 1:]]
    assert least <= relative_error(found, expected) < most


@pytest.mark.parametrize(("ranks", "own"), [(2, 2), (3, 4)])
def test_a_frozen_models_experts_are_divided_if_their_number_allows(ranks, own):
    random_model("mixtral", num_local_experts=4)
    setup = set_up_trained(trained_config("hf", BYTES), ControlPlane(), classifier=False)
    layout = Layout(ep=Group(1, ranks), expert_axes={"sharding": Group()})
    model = FrozenModel(setup, layout, PrecisionPolicy())._model
    assert {len(block.mlp.experts) for block in model.blocks.chunks[0]} == {own}


def test_blocks_that_share_pages_do_not_overlap_and_are_given_back(monkeypatch):
    monkeypatch.setattr(machine, "_regions", machine._Regions())
    monkeypatch.setattr(machine, "_REGION_BYTES", 1 << 16)
    sizes = np.random.default_rng(0).integers(1, 20_000, 40)
    blocks = [machine.zero_pages(int(size)) for size in sizes]
    mappings = [weakref.ref(block.obj) for block in blocks]
    arrays = [np.frombuffer(block, np.uint8) for block in blocks]
    for array, size in zip(arrays, sizes, strict=True):
        assert len(array) == size and not array.any()
        array.fill(1)
    del blocks, arrays, array
    gc.collect()
    assert not any(mapping() for mapping in mappings)
