"""Paddle's launcher, which writes the whole environment, secrets included, into its log folder."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

# With a log folder that only its user can read, and that lies in no repository.
LAUNCHER = 'python -m paddle.distributed.launch --log_dir "$(mktemp -d)"'
# A rank reads these from its backup file where they are too long for an environment.
_BACKED_UP = ("TRAINER_IP_PORT_LIST", "PADDLE_TRAINER_ENDPOINTS")


def erase_logged_environment() -> None:
    """A rank erases its own copies. The first also erases all others, even earlier launches'."""
    if "PADDLE_BACKUP_ENV_PATH" not in os.environ:
        return
    folder = Path(os.environ["PADDLE_BACKUP_ENV_PATH"]).parent
    names = [os.environ.get(x) for x in ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", "POD_NAME")]
    rank, local_rank, pod = ["[0-9]*", "[0-9]*", "*"] if names[0] == "0" else names
    for pattern, erase in (
        (f"backup_env.{rank}.json", _empty_backup),
        (f"envlog.{local_rank}", Path.unlink),
        (f"*.{pod}.log", _remove_pod_log),
    ):
        for path in folder.glob(pattern):
            # Another rank was first, the launcher is still writing, or the file is another user's.
            with suppress(OSError, ValueError):
                erase(path)


def _empty_backup(path: Path) -> None:
    """Its rank needs the file, and may be reading it."""
    variables = json.loads(path.read_bytes())
    if (kept := {name: variables[name] for name in _BACKED_UP if name in variables}) != variables:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(kept, file)
        Path(file.name).replace(path)


def _remove_pod_log(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(start := b"environ({")) == start:
            path.unlink()
