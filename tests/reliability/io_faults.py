"""Builds io_fault.c, and aims it."""

import functools
import subprocess
import tempfile
from pathlib import Path

_SCRATCH = tempfile.TemporaryDirectory(prefix="fleetx-io-fault-")


@functools.cache
def _library():
    library, source = Path(_SCRATCH.name, "io_fault.so"), Path(__file__).with_name("io_fault.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-O1", source, "-o", library, "-ldl"], check=True)
    return library


def io_fault(kind, text, skip=0, rank=None, note="struck"):
    """The environment of a job in which one operation on a path with `text` fails or hangs."""
    return {
        "LD_PRELOAD": str(_library()),
        "FAULT": f"{rank or 0} {kind} {skip} {text}",
        "FAULT_NOTE": str(Path(note).absolute()),
    } | ({} if rank is None else {"FAULT_NEEDS_A_RANK": "1"})  # or the launcher would be rank 0
