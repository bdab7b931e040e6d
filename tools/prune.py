"""The same as `fleetx prune`, also in a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fleetx.cli import main

sys.exit(main(["prune", *sys.argv[1:]]))
