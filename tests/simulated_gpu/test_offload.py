"""With `sharding_offload`, against the same runs without it. test_layouts.py has several GPUs."""

from pathlib import Path

import paddle
import pytest

from fleetx.distributed import buckets
from fleetx.engine.trainer import run_training
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.gpu import host
from tests.helpers import assert_same_bits, column, relative_error, small_config, tensors, train
from tests.parallel import traps
from tests.parallel.jobs import assert_same_run
from tests.simulated_gpu.runs import CPU, FAMILIES, OFFLOAD, SHORT, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def in_many_parts(monkeypatch):
    traps.offload_in_many_parts(monkeypatch)


def assert_same_state(out, reference):
    found, expected = tensors(out), tensors(reference)
    assert found.keys() == expected.keys()
    for name in (name for name in expected if "k_proj.bias" not in name):
        assert relative_error(found[name], expected[name]) < 1e-5, name


@pytest.mark.parametrize(
    ("precision", "keys"),
    [
        ("float32", []),
        ("float16 O1", ["Optimizer={name: SGD, momentum: 0.9}", "Global.micro_batch_size=4"]),
        ("float16 O2", ["Distributed.sharding.reduce_overlap=false"]),
        ("bfloat16 O2", [*FAMILIES["llama"], "Model.use_recompute=true"]),
    ],
)
def test_an_offloaded_run_is_the_same_run(precision, keys):
    small_config()  # it writes the text
    plain = record("plain", *on_gpu(precision), *keys)
    offloaded = record("offloaded", *on_gpu(precision), *keys, OFFLOAD)
    assert_same_run(offloaded, plain)
    assert_same_state(offloaded, plain)


def test_runs_resume_with_and_without_offload():
    keys = [*SHORT, *on_gpu("bfloat16 O2"), "Global.micro_batch_size=4"]
    train(*keys, out="unbroken")
    for last, offloads in enumerate(["true", "false", "true"], 1):
        train(*keys, f"Engine.max_steps={last}", OFFLOAD.replace("true", offloads), out="changed")
    assert_same_bits(tensors("changed"), tensors("unbroken"))


def test_an_overflow_skips_the_same_steps():
    keys = [*SHORT, *on_gpu("float16 O2"), "Engine.max_steps=6"]
    keys += ["Engine.mix_precision.scale_loss=1e6"]
    train(*keys, out="plain")
    train(*keys, OFFLOAD, out="offloaded")
    assert column("found_inf", "offloaded") == column("found_inf", "plain")
    assert set(column("found_inf", "plain")) == {0, 1}
    assert_same_state("offloaded", "plain")


def test_the_references_serve_without_kernels(monkeypatch):
    monkeypatch.setenv("FLEETX_KERNELS", "off")
    keys = [*SHORT, *on_gpu("bfloat16 O2"), "Engine.max_steps=2"]
    train(*keys, out="plain")
    train(*keys, OFFLOAD, out="offloaded")
    assert_same_state("offloaded", "plain")


def test_gradients_leave_during_backward_and_the_gpu_keeps_two_blocks(monkeypatch):
    monkeypatch.setattr(buckets, "bucket_limit", lambda _: 1)
    events, download = [], host.Pinned.download
    monkeypatch.setattr(host.Pinned, "download", lambda *a: events.append("sent") or download(*a))

    class Watched(Pretrain):
        def build_model(self):
            model = super().build_model()
            first = next(x for x in model.parameters() if ".0.norm1" in x.info.shard.name)
            first.register_hook(lambda _: events.append("first block"))
            return model

    def look(_, step, gradients):
        state = [tensor for _, _, tensor in step.optimizer.state()]
        held = [*gradients.tensors, *state, *(weight.values for weight in step.weights)]
        assert all(tensor.place.is_cpu_place() for tensor in held)
        assert not any(tensor.place.is_cpu_place() for tensor in step.module.model.parameters())
        block = max(bucket.size for bucket in step.store.buckets if bucket.block)
        assert len(step.store.pool._free[block, paddle.float32]) == 2

    keys = *on_gpu("bfloat16 O2"), OFFLOAD, "Model.num_layers=5", "Engine.max_steps=1"
    run_training(Watched, small_config(*keys), look)
    assert events.index("first block") >= 4


def test_on_a_cpu_the_key_changes_nothing():
    train(CPU, "Engine.max_steps=1", out="plain")
    train(CPU, "Engine.max_steps=1", OFFLOAD, out="offloaded")
    assert_same_bits(tensors("offloaded"), tensors("plain"))
    assert "changes nothing on a CPU" in Path("offloaded/train.log").read_text()
