"""The command line. Help and configuration errors come before Paddle loads."""

import argparse
import signal
import sys
from collections.abc import Sequence

from fleetx import __version__
from fleetx.cli import (
    chat,
    compare,
    convert,
    evaluate,
    export,
    generate,
    inference,
    plan,
    predict,
    preprocess,
    serve,
    tokenizer,
    train,
    verify,
)
from fleetx.common.console import discard, printable
from fleetx.common.errors import BAD_INPUT, InputError, RankLostError, explain_os_error, first_line

COMMANDS = {
    "train": train,
    "eval": evaluate,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "predict": predict,
    "compare": compare,
    "tokenizer": tokenizer,
    "preprocess": preprocess,
    "convert": convert,
    "export": export,
    "inference": inference,
    "plan": plan,
    "verify": verify,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fleetx", description="LLM training on PaddlePaddle.")
    parser.add_argument("--version", action="version", version=f"fleetx {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = command.__doc__ or ""
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        return int(COMMANDS[options.command].run(options))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except (InputError, RankLostError, OSError) as error:
        message = explain_os_error(error) if isinstance(error, OSError) else error
        print(printable(f"error: {message}"), file=sys.stderr)
        return BAD_INPUT
    except UnicodeEncodeError as error:
        if sys.getfilesystemencoding() == "utf-8":
            raise
        print(
            f"error: this locale cannot spell {error.object!a}; set PYTHONUTF8=1", file=sys.stderr
        )
        return BAD_INPUT
    except MemoryError as error:
        print(f"error: out of memory ({first_line(error)})", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
