"""`fleetx` with these arguments, but it is killed at the given call of a function."""

import os
import signal
import sys
from itertools import count
from pkgutil import resolve_name

from fleetx.cli import main

if __name__ == "__main__":
    home, name, number, *arguments = sys.argv[1:]
    owner, calls = resolve_name(home), count(1)
    function = getattr(owner, name)

    def dying(*given, **named):
        if next(calls) == int(number):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*given, **named)

    setattr(owner, name, dying)
    sys.exit(main(arguments))
