"""Runs on the simulated GPU, and their comparison with the CPU's."""

from pathlib import Path

from fleetx.ops import gpu
from fleetx.verification.comparison import TOLERANCES, gradient_differences, report_differences
from tests.finetuning import NO_DROPOUT
from tests.parallel.jobs import Case

CPU = "Global.device=cpu"
OFFLOAD = "Distributed.sharding.sharding_offload=true"
# With so large an epsilon, Adam does not make whole steps of 16-bit rounding errors.
SMOOTH = "Optimizer={epsilon: 0.1, lr: {learning_rate: 0.03}}"
SHORT = ["Engine.max_steps=3", "Global.micro_batch_size=2", SMOOTH, NO_DROPOUT]
FAMILIES = {"gpt2": [], "llama": ["Model={architecture: llama, num_key_value_heads: 2}"]}
PRECISIONS = ["float32", "float16 O1", "float16 O2", "bfloat16 O1", "bfloat16 O2"]


def on_gpu(precision):
    dtype, *level = precision.split()
    keys = f"{{enable: true, dtype: {dtype}, level: {''.join(level)}, scale_loss: 1024}}"
    return ["Global.device=gpu", *[f"Engine.mix_precision={keys}"] * bool(level)]


def record(out, *overrides):
    Case(out, [*SHORT, *overrides]).run()
    return Path(out)


def assert_near(out, reference, precision):
    """Within half of what `verify --device gpu` allows, and with every fused op still in use."""
    tolerance = TOLERANCES[precision.split()[0]] / 2
    gradients = gradient_differences(out, reference, tolerance)
    reports = [
        x for name in ("loss", "grad_norm") for x in report_differences(out, reference, name)
    ]
    assert gradients and reports and not gpu.replaced
    worst = max(gradients + reports, key=lambda difference: difference.size)
    assert worst.size < tolerance, worst
