"""`plan`: from its arguments and the module to the planner's workload and device."""

import argparse
import json
import math
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fleetx.cli.options import add_configuration, count
from fleetx.common.arithmetic import divisors
from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.machine import hush_paddle_import, rank_memory, usable_cores
from fleetx.config import Config
from fleetx.config.loader import load_config_for_any_launch, read_config
from fleetx.config.objectives import with_answer_length
from fleetx.config.parallel import MODEL_AXES
from fleetx.config.resolve import require_training
from fleetx.config.schema import DistributedConfig
from fleetx.config.transformer import describes_transformer, transformer_spec
from fleetx.spec.model import ModelSpec

if TYPE_CHECKING:
    from fleetx.data.samples import Samples
    from fleetx.engine.module import Module
    from fleetx.planner.devices import Device
    from fleetx.planner.workload import Workload

_TOP_OF_TABLE, _TOP_OF_JSON = 10, 1000
_CPU_RANKS = 8  # on one machine, even if it has fewer cores
# Each flag: the device's field, its unit, and the help.
_FIGURES = {
    "memory": ("memory", 2**30, "GIB", "of one device"),
    "host-memory": ("host_memory", 2**30, "GIB", "one GPU's share of its host's, for offload"),
    "tflops": ("flops", 1e12, "N", "one device's peak for the run's precision"),
    "link": ("link", 1e9, "GB/S", "from one device to the others of its node"),
    "network": ("network", 1e9, "GB/S", "from one device to other nodes"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)
    parser.add_argument("--devices", type=count, default=1, metavar="N", help="on all nodes")
    parser.add_argument(
        "--device",
        type=lambda name: "cpu" if name.lower() == "cpu" else name.upper().replace(" ", ""),
        choices=["cpu", "A100", "H100", "H200", "B200", "L40S", "RTX4090"],
        help="the preset for the figures below (default: this machine's kind)",
    )
    parser.add_argument(
        "--devices-per-node",
        type=count,
        metavar="N",
        help="default: 8, or this machine's GPUs or cores",
    )
    for flag, (_, _, metavar, meaning) in _FIGURES.items():
        parser.add_argument(f"--{flag}", type=_positive, metavar=metavar, help=meaning)
    parser.add_argument(
        "--top",
        type=count,
        metavar="N",
        help=f"how many to list (default: {_TOP_OF_TABLE}, or {_TOP_OF_JSON} as JSON)",
    )
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(options: argparse.Namespace) -> int:
    """List the layouts that fit your devices, or the changes that would."""
    from fleetx.planner.report import Report
    from fleetx.planner.search import rank_layouts

    file, overrides, devices = options.config, options.override, options.devices
    config = load_config_for_any_launch(file, overrides, devices)
    work = describe_workload(config, _device(options, config))
    top = options.top or (_TOP_OF_JSON if options.json else _TOP_OF_TABLE)
    ranking = rank_layouts(work, devices, top)
    written = read_config(file, overrides).as_dict()
    report = Report(work, devices, ranking, written, [file, *overrides])
    if options.json:
        print(json.dumps(report.as_json(), indent=1))
    elif ranking.best:
        print(report.as_text())
    if not ranking.best:
        shortage = report.shortage(partial(_memory_among, options, work.device))
        print(shortage, file=sys.stderr if options.json else sys.stdout)
    return 0 if ranking.best else 1


def describe_workload(config: Config, device: "Device") -> "Workload":
    """It loads Paddle only if it has to ask the module."""
    from fleetx.data.kinds import with_rows_of_data
    from fleetx.planner.workload import Workload

    require_training(config := with_rows_of_data(config, may_be_absent=True))
    config = with_answer_length(config)
    alone = config.replace(distributed=DistributedConfig(dp_degree=1))
    spec, axes = _spec_in_the_file(config), MODEL_AXES
    if spec is None:
        module = _module_class(alone)
        alone = module.with_model_sizes(alone)
        spec, axes = module.model_spec(alone), module.model_axes()
    if spec is None:
        raise InputError(
            f"Model.module is {config.model.module}, whose sizes plan does not know; give the "
            "module a model_spec"
        )
    work = Workload.of(config, spec, device, None)
    if config.engine.run_mode == "epoch" or config.data.train.dataset.is_packed:
        try:
            read, samples = _read_samples(alone)
        except InputError as error:
            length = work.rollouts.prompt if work.rollouts else work.length
            log.warning(f"{error}. Assuming that each sample has {length} tokens")
        else:  # the data may have made LoRA train the embeddings too
            config = config.updated({"Model.lora": read.config.model.lora})
            work = Workload.of(config, read.model_spec(read.config) or spec, device, samples)
    if config.model.teacher:
        hush_paddle_import()
        from fleetx.models.frozen_setup import teacher_without_weights

        work = replace(work, teacher_sizes=teacher_without_weights(config))
    return replace(work, axes=axes)


def _spec_in_the_file(config: Config) -> ModelSpec | None:
    """If the keys say it all."""
    from fleetx.data.tokenizers.library import BYTES
    from fleetx.data.tokenizers.loading import GPT2

    model, known = config.model, {GPT2: 50257, "gpt2": 50257, BYTES: 257}
    usual = known.get(model.tokenizer or GPT2) if model.name == "GPT" else None
    if not (describes_transformer(config) and (size := model.vocab_size or usual)):
        return None
    return transformer_spec(config.updated({"Model.vocab_size": size}))


def _module_class(config: Config) -> "type[Module]":
    hush_paddle_import()
    from fleetx.objectives import module_class

    hush_libraries()
    return module_class(config)


def _read_samples(config: Config) -> "tuple[Module, Samples]":
    if config.model.is_built_in and not config.data.train.dataset.input_dir:
        raise InputError("no --data is given")
    module_class = _module_class(config)
    from fleetx.distributed.mesh import Layout

    module = module_class(config.model_copy(deep=True), Layout())
    if not (samples := module.build_data("train")):
        raise InputError(f"{config.model.module} has no training samples")
    return module, samples


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number above 0")


def _makes_whole_nodes(total: int, per_node: int | None) -> bool:
    return not per_node or total <= per_node or total % per_node == 0


def _cpu_ranks(options: argparse.Namespace, total: int) -> int:
    """Those that share one host."""
    return min(options.devices_per_node or max(usable_cores(), _CPU_RANKS), total)


def _memory_among(options: argparse.Namespace, device: "Device", total: int) -> float:
    """Of one among `total` devices; 0 if they make no whole nodes."""
    if not _makes_whole_nodes(total, options.devices_per_node):
        return 0
    if device.is_gpu or options.memory:
        return device.memory
    return device.memory * _cpu_ranks(options, options.devices) / _cpu_ranks(options, total)


def _device(options: argparse.Namespace, config: Config) -> "Device":
    from fleetx.planner import devices

    may_be_gpu = not options.device and config.global_.device != "cpu"
    device = devices.own_gpu() if may_be_gpu else devices.GPUS.get(options.device)
    total, per_node = options.devices, options.devices_per_node
    if device and may_be_gpu:
        device = replace(device, host_memory=rank_memory(min(total, per_node or device.per_node)))
    device = device or devices.cpu(_cpu_ranks(options, total))
    if not _makes_whole_nodes(total, per_node):
        raise InputError(f"{total} devices do not make whole nodes of {per_node}")
    per_node = per_node or device.per_node
    if total > per_node:
        per_node = max(n for n in divisors(total) if n <= per_node)
    given = {
        field: value * unit
        for flag, (field, unit, *_) in _FIGURES.items()
        if (value := getattr(options, flag.replace("-", "_")))
    }
    float32_flops = given.get("flops", device.float32_flops)
    return replace(device, per_node=per_node, float32_flops=float32_flops, **given)
