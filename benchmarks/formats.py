"""The speed and memory of `preprocess` for the same documents in several formats."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from xopen import xopen

from benchmarks.tokenizing import documents
from fleetx.common.files import describe_file

NAMES = ("a.jsonl", "a.jsonl.zst", "a.parquet")


def write(path: Path, megabytes: int) -> None:
    import pyarrow
    from pyarrow import parquet

    texts = (f"{number} {text}" for number, text in enumerate(documents(megabytes)))
    if path.suffix == ".parquet":  # in one row group, which is the hardest to stream
        parquet.write_table(pyarrow.table({"text": list(texts)}), path)
        return
    with xopen(path, "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def measure(path: Path) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    command = [sys.executable, "-m", "fleetx", "preprocess", path, "--output", path.with_name("p")]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    for megabytes in parser.parse_args().megabytes:
        for name in NAMES:
            with tempfile.TemporaryDirectory() as folder:
                with ProcessPoolExecutor(1) as other:  # a child starts with its parent's peak
                    other.submit(write, path := Path(folder, name), megabytes).result()
                seconds, peak = measure(path)
                checksum = describe_file(path.with_name("p_ids.npy")).crc32
            figures = f"{megabytes / seconds:.2f} MB/s, {peak:.0f} MiB, ids #{checksum:08x}"
            print(f"{megabytes} MB of {name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
