"""The command line. Help and configuration errors come before Paddle loads."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fleetx import __version__
from fleetx.cli import corpus, generate, plan, pruning, scoring, serve, training, weights
from fleetx.cli.options import add_configuration
from fleetx.common.console import discard, printable
from fleetx.common.errors import BAD_INPUT, InputError, RankLostError, explain_os_error, first_line


class Command(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]  # its docstring is the help


COMMANDS = {
    "train": Command(add_configuration, training.train),
    "eval": Command(scoring.evaluate_arguments, scoring.evaluate),
    "generate": Command(generate.prompt_arguments, generate.generate),
    "chat": Command(generate.chat_arguments, generate.chat),
    "serve": Command(serve.add_arguments, serve.run),
    "predict": Command(scoring.predict_arguments, scoring.predict),
    "compare": Command(training.compare_arguments, training.compare),
    "tokenizer": Command(corpus.tokenizer_arguments, corpus.tokenizer),
    "preprocess": Command(corpus.preprocess_arguments, corpus.preprocess),
    "convert": Command(weights.convert_arguments, weights.convert),
    "merge": Command(weights.merge_arguments, weights.merge),
    "prune": Command(pruning.add_arguments, pruning.run),
    "export": Command(weights.export_arguments, weights.export),
    "inference": Command(generate.prompt_arguments, generate.inference),
    "plan": Command(plan.add_arguments, plan.run),
    "verify": Command(training.verify_arguments, training.verify),
}
_EXAMPLES = """examples:
  fleetx train -c sft --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --output out
  fleetx eval out --data test.jsonl
  fleetx serve out:best"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fleetx",
        description="LLM training on PaddlePaddle.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action="version", version=f"fleetx {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, (add_arguments, run) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=run.__doc__, description=run.__doc__))
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = "; change a key with -o KEY=VALUE" if hasattr(options, "override") else ""
        parser.error(printable(f"unrecognized arguments: {' '.join(unknown)}{hint}"))
    try:
        return COMMANDS[options.command].run(options)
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
