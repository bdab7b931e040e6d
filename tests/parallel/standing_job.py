"""Two sharding ranks that stay up, so that a test of one process runs on them as it is."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest

import fleetx
from fleetx.common.console import log
from tests.helpers import SMALL
from tests.parallel.processes import start_ranks

LAYOUT = "Distributed.sharding={sharding_degree: 2, sharding_stage: 2}"


class StandingJob:
    def __init__(self):
        self.ranks, self.trap = [], None

    def train(self, overrides, config=SMALL):
        """Both ranks must end alike. Rank 0's log goes to this process's."""
        from fleetx.engine.callbacks import Outcome

        if not self.ranks or any(rank.poll() is not None for rank in self.ranks):
            self.close()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.ranks = start_ranks(2, [sys.executable, __file__], **pipes)
        request = json.dumps([str(Path.cwd()), str(config), [*overrides, LAYOUT], self.trap])
        for rank in self.ranks:
            print(request, file=rank.stdin, flush=True)
        first, second = (json.loads(rank.stdout.readline()) for rank in self.ranks)
        for level, message in first["log"]:
            log.log(level, message)
        if "error" in first or "error" in second:
            assert first["error"] == second["error"]
            raise fleetx.InputError(first["error"])
        assert first["outcome"]["step"] == second["outcome"]["step"]
        paths = {key: Path(x) for key, x in first["outcome"].items() if "checkpoint" in key and x}
        validations = {int(step): x for step, x in first["outcome"]["validations"].items()}
        return Outcome(**first["outcome"] | paths | {"validations": validations})

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.communicate()


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from tests.parallel import traps

    for line in sys.stdin:
        folder, config, overrides, trap = json.loads(line)
        os.chdir(folder)
        log.handlers = [lines := BufferingHandler(sys.maxsize)]
        with pytest.MonkeyPatch.context() as patch:
            traps.no_curves(patch)
            traps.no_collections(patch)
            if trap:
                getattr(traps, trap)(patch)
            try:
                reply = {"outcome": asdict(fleetx.train(fleetx.load_config(config, overrides)))}
            except fleetx.InputError as error:
                reply = {"error": str(error)}
        reply["log"] = [(x.levelno, x.getMessage()) for x in lines.buffer]
        print(json.dumps(reply, default=str), file=replies, flush=True)


if __name__ == "__main__":
    serve()
