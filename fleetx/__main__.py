"""The `fleetx` command."""

from fleetx.common.machine import lasting_objects, own_the_process


def run() -> int:
    own_the_process()
    with lasting_objects():
        from fleetx.cli import main

    return main()


if __name__ == "__main__":
    raise SystemExit(run())
