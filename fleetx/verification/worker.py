"""What each rank of `verify` runs."""

import logging
import os
import sys

from fleetx.common.console import log
from fleetx.common.errors import BAD_INPUT, InputError, RankLostError
from fleetx.common.machine import hush_paddle_import
from fleetx.common.signals import terminate_with_parent
from fleetx.config import load_config

if __name__ == "__main__":
    terminate_with_parent()
    hush_paddle_import()
    os.environ["FLEETX_BFLOAT16"] = "emulate"  # the copy is small enough for any CPU
    from fleetx.verification.comparison import record

    log.setLevel(logging.ERROR)
    try:
        record(load_config(sys.argv[1]))
    except (InputError, RankLostError) as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
