"""metrics.jsonl, from which the dashboard and the curves can always be made again."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleetx.common.files import json_line, replacing

Record = dict[str, Any]


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:  # a line that a kill cut short
                    continue
                if isinstance(record, dict) and {"split", "step", "loss"} <= record.keys():
                    yield record

    def rewind(self, step: int) -> None:
        """Drops the reports of steps that are about to run again."""
        with replacing(self.path) as path, path.open("w") as file:
            file.writelines(json_line(record) for record in self if 0 <= record["step"] <= step)

    def append(self, record: Record) -> None:
        with self.path.open("a") as file:
            file.write(json_line(record))
