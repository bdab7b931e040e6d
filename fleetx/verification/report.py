"""What `verify` prints."""

from fleetx.common.console import table
from fleetx.common.errors import counted
from fleetx.config import Config
from fleetx.config.fields import flattened
from fleetx.verification.comparison import Difference
from fleetx.verification.trial import Comparison, Trial

_ROUTINE = ("Engine.eval_", "Engine.test_", "Engine.save_load.", "Engine.logging_", "Global.device")
_NOT_CHECKED = """\
A CPU cannot check:
  NCCL and the network: these ranks used Gloo, on one machine
  float16 with its loss scaling, and Paddle's autocast
  the GPU's kernels, flash attention among them, and its dropout masks
  whether the full size fits: see `fleetx plan`"""
_NOT_CHECKED_ON_GPUS = """\
Not checked:
  the network between hosts
  dropout outside attention, whose masks differ from the CPU's
  whether the full size fits: see `fleetx plan`"""


def what_was_shrunk(config: Config, trial: Trial) -> str:
    old, new = (flattened(x.as_dict()) for x in (config, trial.small))
    changes = {
        key: f"{old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key) and not key.startswith(_ROUTINE)
    }
    if any(path.is_relative_to(trial.folder) for path in trial.small.data.train.dataset.paths):
        changes = {key: text for key, text in changes.items() if not key.startswith("Data.")}
        changes["Data"] = f"a made-up {config.data.train.dataset.name}"
    if "Model.pretrained" in changes:
        changes["Model.pretrained"] = f"{config.model.pretrained} -> random weights"
        # The weights would have replaced the file's sizes.
        sizes = (f"Model.{key}" for key in trial.spec.size_keys()) if trial.spec else ()
        changes |= {key: f"the weights' -> {new[key]}" for key in sizes}
    return f"Shrunk:\n{table(list(changes.items()), indent=2)}"


def differences(comparison: Comparison) -> str:
    steps = [difference.step for difference in comparison.gradients + comparison.reports]
    count = len({difference.name for difference in comparison.gradients})
    losses = [x for x in comparison.reports if x.name.endswith("loss")]
    return "\n".join(
        [
            f"{comparison.title}, steps {min(steps)} to {max(steps)}, against "
            f"{comparison.reference}:",
            f"  losses differ by at most {_largest(losses)}",
            f"  gradients of {count} tensors by at most {_largest(comparison.gradients)}",
        ]
    )


def verdict(trial: Trial, comparisons: list[Comparison], on_gpus: bool = False) -> str:
    lines = [_NOT_CHECKED_ON_GPUS if on_gpus else _NOT_CHECKED]
    if trial.keeps_micro_batch:
        lines.append(
            "The module uses Paddle's dropout or a batch norm, so its results depend on the "
            "micro-batch size, and the one process kept that size."
            + (" Paddle's dropout must be off for a GPU to agree with a CPU." if on_gpus else "")
        )
    failed = next((comparison for comparison in comparisons if comparison.mismatches), None)
    if failed is None:
        least, *more = sorted({comparison.tolerance for comparison in comparisons})
        bounds = f"{least:.0e}" + "".join(f", or {x:.0e} in mixed precision" for x in more)
        return "\n".join([*lines, "", f"PASSED: all relative differences are within {bounds}"])
    first, *rest = failed.mismatches
    what = f"the gradient of {first.name}" if first in failed.gradients else f"the {first.name}"
    others = sum(x.step == first.step and x in failed.gradients for x in rest)
    return "\n".join(
        [
            *lines,
            "",
            f"FAILED: {failed.title}: {what} differs in step {first.step}, by {first.size:.1e} of "
            f"its size, where {failed.tolerance:.0e} is allowed"
            + (f"; so do those of {counted(others, 'more tensor')}" if others else ""),
        ]
    )


def _largest(differences: list[Difference]) -> str:
    worst = max(differences, key=lambda difference: difference.size)
    return f"{worst.size:.1e}" + (f" ({worst.name}, step {worst.step})" if worst.size else "")
