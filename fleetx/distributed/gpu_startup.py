"""What a job settles on its GPUs before the first step."""

import os

import paddle

from fleetx.common.console import log
from fleetx.distributed.control.plane import ControlPlane
from fleetx.ops import gpu
from fleetx.ops.self_check import Verdict


def make_deterministic() -> None:
    """Attention's and the embedding's gradients otherwise use atomic adds, in any order."""
    paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
    os.environ.setdefault("NCCL_ALGO", "Ring")  # NCCL's own choice may differ between launches


def replace_failed_ops(control: ControlPlane, verdicts: list[Verdict]) -> None:
    """An op that failed its self-check on any rank is replaced on all, so that replicas agree."""

    def first_faults(ranks: list[dict[str, str]]) -> dict[str, str]:
        by_rank = reversed(list(enumerate(ranks)))
        return {
            op: f"on rank {n} it {text}" for n, faults in by_rank for op, text in faults.items()
        }

    own = {verdict.op: verdict.text for verdict in verdicts if verdict.has_failed}
    faults = control.decide("the self-check of the GPU's ops", lambda: own, first_faults)
    for op, fault in faults.items():
        if op not in gpu.replaced and control.rank == 0:
            log.warning(
                f"{op} is replaced by slower ops, since {fault}; please report this with the "
                "output of `fleetx verify -c FILE --device gpu`"
            )
        gpu.replaced.add(op)
