"""Runs the small copy on this machine's GPUs, and compares it with one process on the CPU.

As a program, it writes what a bug report needs: the GPU, the versions, and each op's self-check.
"""

import json
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import paddle

from fleetx import __version__
from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common.console import log, table
from fleetx.common.errors import InputError
from fleetx.common.signals import terminate_with_parent
from fleetx.config import Config
from fleetx.config.parallel import KEYS, Degrees, batch_sizes, layout_in_words, with_batch
from fleetx.config.precision import PrecisionPolicy, why_float32_on_gpu
from fleetx.distributed.device import choose_device, lack_of_gpus
from fleetx.objectives import module_class
from fleetx.ops import gpu
from fleetx.ops.gpu.self_check import Sizes, check_model_ops, check_optimizer_ops
from fleetx.verification.ranks import run_ranks
from fleetx.verification.trial import ALONE, Comparison, Trial, in_layout

_LOSS_SCALE = 1024.0  # a run's own first scale may overflow, and a skipped step compares nothing


def visible_gpus() -> int:
    if cause := lack_of_gpus():
        raise InputError(f"--device is gpu, but {cause}")
    return paddle.device.cuda.device_count()


class GpuTrial:
    def __init__(self, config: Config, trial: Trial, gpus: int) -> None:
        self._trial, self._gpus, self._sizes = trial, gpus, _full_sizes(config)
        wish = config.engine.mix_precision
        self._lack = why_float32_on_gpu(wish, gpu.capability()) if wish.enable else None
        self._precision = PrecisionPolicy() if self._lack else PrecisionPolicy.of(wish, on_gpu=True)
        self._small = _on_at_most(gpus, trial.small).updated(
            {
                "Model.hidden_dropout_prob": 0.0,
                "Model.attention_probs_dropout_prob": 0.0,
                "Engine.save_load.save_steps": 1,
                "Engine.mix_precision.enable": False,
                "Engine.mix_precision.scale_loss": _LOSS_SCALE,
            }
        )

    def describe_machine(self) -> str:
        """A process of its own runs the self-check, so that even a crash ends in a report."""
        folder, types = self._trial.folder / "machine", self._precision
        command = [sys.executable, "-m", __name__, folder / "report"]
        command += [types.matmuls, types.weights, json.dumps(asdict(self._sizes))]
        log.info("checking the GPU's ops")
        run_ranks(1, command, folder, self._trial.seconds, True)
        report = (folder / "report").read_text("utf-8")
        if self._lack:
            report += f"\n\nSince {self._lack}, training on it uses float32."
        if (wanted := Degrees.of(self._trial.small).ranks) > self._gpus:
            report += (
                f"\n\nThe layout's modes take {wanted} GPUs, and this machine has {self._gpus}, so "
                f"the GPUs run only {layout_in_words(self._small)}."
            )
        return report

    def comparisons(self) -> Iterator[Comparison]:
        trial, micro = self._trial, batch_sizes(self._small, "train").micro
        reference = trial.named(in_layout(self._small, ALONE, micro), "cpu")
        log.info("training on one process without dropout")
        trial.run(reference)
        # A GPU would draw other initial values for Paddle's stock layers.
        start = CheckpointManager.of_output(reference.output_folder).path(1)
        for dtype in dict.fromkeys(["float32", self._precision.matmuls]):
            config = trial.named(self._small, dtype).updated(
                {
                    "Global.device": "gpu",
                    "Engine.save_load.ckpt_dir": str(start),
                    "Engine.mix_precision.enable": dtype != "float32",
                }
            )
            precision = PrecisionPolicy.of(config.engine.mix_precision, on_gpu=True)
            title = f"GPU, {layout_in_words(config)}, {precision}"
            yield trial.compare(title, config, reference.output_folder, "the CPU", dtype)


def _full_sizes(config: Config) -> Sizes:
    """The small copy's would choose other kernels than the run's."""
    module = module_class(config := config.replace(distributed=ALONE))
    with suppress(InputError):  # the tokenizer or the weights may be on the cluster alone
        config = module.with_model_sizes(config)
    return Sizes.of(module.model_spec(config))


def _on_at_most(gpus: int, config: Config) -> Config:
    """Leaves out modes until the rest fit. The batch stays as it is."""
    sizes = batch_sizes(config, "train")
    for name in ("dp", "sep", "pp", "mp", "sharding"):
        if Degrees.of(config).ranks > gpus:
            config = config.updated({KEYS[name]: 1})
    if (degrees := Degrees.of(config)).data_ranks % degrees.ep:
        config = config.updated({KEYS["ep"]: 1})
    return with_batch(config, sizes.whole, sizes.micro)


def _describe_gpu(matmuls: str, weights: str, sizes: Sizes) -> str:
    cuda, version, (major, minor) = paddle.device.cuda, paddle.version, gpu.capability()
    memory = cuda.get_device_properties().total_memory / 2**30
    libraries = f"CUDA {version.cuda()}, cuDNN {version.cudnn()} and NCCL {version.nccl()}"
    verdicts = check_model_ops(matmuls, sizes) + check_optimizer_ops(weights)
    rows = [(x.op, f"{x.text}; training replaces it" if x.has_failed else x.text) for x in verdicts]
    return f"""\
Machine:
  {cuda.device_count()} x {cuda.get_device_name()}, sm_{major}{minor}, {memory:.0f} GiB
  Paddle {paddle.__version__} for {libraries}
  fleetx {__version__}, Python {platform.python_version()}, {platform.platform()}

Each fused op against its reference, in {matmuls}, with {sizes}:
{table(rows, indent=2)}"""


if __name__ == "__main__":
    terminate_with_parent()
    choose_device("gpu")
    path, matmuls, weights, sizes = sys.argv[1:]
    Path(path).write_text(_describe_gpu(matmuls, weights, Sizes(**json.loads(sizes))), "utf-8")
