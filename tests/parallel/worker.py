"""What each rank of a shared launch runs."""

import json
import sys
from pathlib import Path

from fleetx.common.machine import hush_paddle_import

hush_paddle_import()

import pytest  # noqa: E402

from fleetx.ops.gpu import self_check  # noqa: E402
from tests.parallel import traps  # noqa: E402
from tests.parallel.jobs import Case  # noqa: E402

for case in [Case(**fields) for fields in json.loads(Path(sys.argv[1]).read_text())]:
    with pytest.MonkeyPatch.context() as patch:
        traps.no_curves(patch)
        traps.no_collections(patch)
        patch.setattr(self_check, "_LENGTH", 128)  # the real length takes a simulated GPU seconds
        if case.trap:
            getattr(traps, case.trap)(patch)
        case.run()
