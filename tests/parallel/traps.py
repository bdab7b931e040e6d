"""Changes that a case makes to fleetx before it runs. Most put a known fault back."""

import errno
import json
import os
import shutil
import sys
import time
from pathlib import Path

import paddle
import pytest
from paddle import distributed

from fleetx.checkpoint import reader, writer
from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common import files
from fleetx.common.machine import own_rank, world_size
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.pretraining import preprocess
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed import buckets
from fleetx.distributed.collectives import Group
from fleetx.distributed.parameters.placement import Placement, place, placements_of
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.pipeline_schedule import PipelineSchedule
from fleetx.engine.metrics import TrainingMetrics
from fleetx.engine.train_step import TrainStep
from fleetx.engine.trainer import Trainer
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops import gpu
from fleetx.ops.gpu import host, self_check
from fleetx.ops.runtime import amp
from fleetx.optim import offload
from fleetx.optim.optimizer import Optimizer
from tests.helpers import saved_steps
from tests.parallel.processes import wait_until


def no_curves(patch):
    """Drawing takes longer than a small run."""
    patch.setattr("fleetx.engine.reporting.curves.draw_curves", lambda *_: None)


def no_collections(patch):
    """So does a search for garbage among PyTorch's objects."""
    patch.setattr("fleetx.api.free_unused_models", lambda: None)


def _is_last_rank():
    return own_rank() == world_size() - 1


def last_rank_is_on_another_host(patch):
    if _is_last_rank():
        patch.chdir("host1")
        patch.setenv("FLEETX_CACHE", "cache")


def last_rank_has_no_kernels(patch):
    if _is_last_rank():
        no_kernels(patch)


def no_rank_can_read(patch):
    """The file `unreadable` names an error, and the file or folder that gives it."""

    def failing(function):
        def call(path, *arguments, **options):
            with open("unreadable") as note:  # noqa: PTH123
                name, unreadable = note.read().split()
            if str(path) == unreadable:
                raise OSError(number := getattr(errno, name), os.strerror(number), unreadable)
            return function(path, *arguments, **options)

        return call

    patch.setattr(Path, "open", failing(Path.open))
    patch.setattr(os, "scandir", failing(os.scandir))


def last_rank_cannot_read(patch):
    if _is_last_rank():
        no_rank_can_read(patch)


def last_rank_misreads_once(patch):
    faults = iter(["a file was altered"] * _is_last_rank())
    patch.setattr(reader, "fault_of", lambda *given: next(faults, None) or files.fault_of(*given))


def last_rank_lists_no_checkpoint(patch):
    if _is_last_rank():
        patch.setattr(CheckpointManager, "paths", lambda _: {})


def _slow_down(patch, owner, name, seconds):
    function = getattr(owner, name)
    patch.setattr(owner, name, lambda *given: time.sleep(seconds) or function(*given))


def slow_passes(patch):
    _slow_down(patch, Pretrain, "step", 0.55)


def slow_files(patch):
    patch.setattr(writer, "_FILE_VALUES", 10_000)
    _slow_down(patch, writer, "save_arrays", 0.25)


def slow_tokenizer(patch):
    def small_chunks(document, tokenizer):
        text = "".join(document.blocks)
        return (preprocess.Chunk(text[n : n + 30], True) for n in range(0, len(text), 30))

    patch.setattr(preprocess, "chunks_of", small_chunks)
    patch.setattr(preprocess, "_BATCH_CHARACTERS_PER_CORE", 1)
    _slow_down(patch, ByteTokenizer, "encode", 0.25)


def busy_module(patch):
    """It computes for a long time, in code that knows nothing of heartbeats."""

    def after_update(_, applied):
        end = time.monotonic() + 2.5 * applied.item()
        while time.monotonic() < end:
            pass

    patch.setattr(Pretrain, "after_update", after_update)


def _on_the_last_ranks_disk(patch, before_sync):
    def sync(path):
        if path.name.startswith("model-") and _is_last_rank():
            before_sync(int(path.parent.name.split(".")[1].removeprefix("step_")))
        files.sync(path)

    patch.setattr(writer, "sync", sync)


def slow_disk(patch):
    """A save in a run of ten steps lasts until two more are done."""

    def wait(step):
        wait_until(lambda: f'"step": {min(step + 2, 10)},' in Path("out/metrics.jsonl").read_text())
        with Path("seen_while_saving").open("a") as file:
            print(f"{step}: {saved_steps()}", file=file)

    _on_the_last_ranks_disk(patch, wait)


def full_disk(patch):
    def fail(step):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _on_the_last_ranks_disk(patch, fail)


def small_disk(patch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    patch.setattr(shutil, "disk_usage", lambda _: usage)


def validation_is_best_at_step_2(patch):
    losses = [3.0, 1.0, 2.0, 2.5, 1.5, 4.0]
    patch.setattr(Trainer, "_evaluate", lambda trainer, _: {"loss": losses[trainer.state.step - 1]})


def precision_as_on_a_gpu(patch):
    patch.setattr(
        "fleetx.engine.local_model.settle_precision",
        lambda config, *_: PrecisionPolicy.of(config, on_gpu=True),
    )


def float16_as_on_a_gpu(patch):
    precision_as_on_a_gpu(patch)
    patch.setattr(amp, "cast_weights", lambda model, _: model.to(dtype="float16"))


def swiglu_is_wrong_on_the_last_gpu(patch):
    self_check.check_model_ops.cache_clear()
    patch.setattr(gpu, "replaced", set())
    if _is_last_rank():
        swiglu = paddle._C_ops.swiglu
        patch.setattr(paddle._C_ops, "swiglu", lambda *given: 1.5 * swiglu(*given))


def bfloat16_on_any_cpu(patch):
    patch.setenv("FLEETX_BFLOAT16", "emulate")


def bfloat16_on_the_first_rank(patch):
    patch.setenv("FLEETX_BFLOAT16", "off" if _is_last_rank() else "emulate")


def no_kernels(patch):
    patch.setenv("FLEETX_KERNELS", "off")


def tied_weight_counts_twice(patch):
    count = Optimizer.own_sum_squares

    def count_both_ends(optimizer, gradients):
        pairs = zip(optimizer.weights, gradients, strict=True)
        again = [g for weight, g in pairs if "pp" in weight.copy_on]
        return count(optimizer, gradients) + sum(g.square().sum().item() for g in again)

    patch.setattr(Optimizer, "own_sum_squares", count_both_ends)


def partial_sends_of_split_sequences(patch):
    make = PipelineSchedule.strategy

    def with_partial_sends(pipeline, passes):
        strategy = make(pipeline, passes)
        strategy.pipeline_configs = {"enable_partial_send_recv": True}
        return strategy

    patch.setattr(PipelineSchedule, "strategy", with_partial_sends)


def hooks_without_the_accumulation_count(patch):
    """Hooks sum the norms' and biases' gradients after every pass, not once per step."""
    build = ParameterStore.__init__

    def with_hooks(store, model, layout, *more):
        for parameter in model.parameters():
            if placements_of(parameter)["mp"] is Placement.PARTIAL:
                place(parameter, "mp", Placement.REPLICATED)
                parameter._register_backward_hook(
                    lambda parameter=parameter: layout.mp.all_reduce(parameter.grad)
                )
        build(store, model, layout, *more)

    patch.setattr(ParameterStore, "__init__", with_hooks)


def late_collectives(patch, names=("all_reduce", "reduce_scatter", "all_gather")):
    """A started collective runs only when it is waited for, which is the latest that a GPU may."""
    patch.setattr(buckets, "bucket_limit", lambda _: 3000)
    for name in (f"start_{name}" for name in names):
        start = getattr(Group, name)
        patch.setattr(Group, name, lambda *a, start=start: lambda: start(*a)())


def a_late_bucket_for_each_layer(patch):
    """All-gathers run at once, since ranks that use other layers wait for them in other orders."""
    late_collectives(patch, ("all_reduce", "reduce_scatter"))
    patch.setattr(buckets, "bucket_limit", lambda _: 1)


def offload_in_many_parts(patch):
    """As in a large model, buckets, the update's rounds and the sums of passes cut tensors."""
    late_collectives(patch)
    patch.setattr(offload, "_ROUND_VALUES", 5000)
    patch.setattr(host, "_ADDED_AT_ONCE", 3000)


def counts_collectives(patch):
    """Writes the names of those from the last step's start to its report into collectives.json."""
    names, compute, report = [], TrainStep.compute_gradients, TrainingMetrics.take_record

    def counted(name, function):
        return lambda *given, **options: names.append(name) or function(*given, **options)

    def take_record(metrics, step):
        record = report(metrics, step)
        if own_rank() == 0:
            (metrics._module.config.output_folder / "collectives.json").write_text(
                json.dumps(names)
            )
        return record

    for name in distributed.stream.__all__:  # the other collectives call these
        patch.setattr(distributed.stream, name, counted(name, getattr(distributed.stream, name)))
    patch.setattr(TrainStep, "compute_gradients", lambda *given: names.clear() or compute(*given))
    patch.setattr(TrainingMetrics, "take_record", take_record)


def counts_collectives_of_small_buckets(patch):
    counts_collectives(patch)
    patch.setattr(buckets, "bucket_limit", lambda _: 14_000)


def gpu_ops_without_host_waits(patch):
    no_kernels(patch)
    steps_without_host_waits(patch)


def steps_without_host_waits(patch):
    """From the second step on, no copy may make the host wait."""

    def refusing(name, function):
        def refuse(*arguments, **options):
            caller = sys._getframe(1).f_code.co_filename  # these two have a branch for GPUs
            assert caller.endswith(("ops/gpu/__init__.py", "ops/dropout.py")), (
                f"{caller} calls {name}"
            )
            return function(*arguments, **options)

        return refuse

    def watched(method):
        def run(train_step, *arguments):
            with pytest.MonkeyPatch.context() as watch:
                if train_step.optimizer.updates.item():
                    watch.setattr(paddle, "to_tensor", refusing("to_tensor", paddle.to_tensor))
                    for name in ("item", "numpy", "tolist", "__bool__", "__int__", "__float__"):
                        watch.setattr(paddle.Tensor, name, refusing(name, None))
                return method(train_step, *arguments)

        return run

    for name in ("compute_gradients", "apply_gradients"):
        patch.setattr(TrainStep, name, watched(getattr(TrainStep, name)))
