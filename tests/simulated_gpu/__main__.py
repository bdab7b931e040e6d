"""`python -m tests.simulated_gpu MODULE ARGUMENT...` runs that module with four simulated GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu.build import build

with tempfile.TemporaryDirectory(prefix="fleetx-simulated-gpu-") as folder:
    environment = os.environ | build(Path(folder))
    sys.exit(subprocess.run([sys.executable, "-m", *sys.argv[1:]], env=environment).returncode)
