"""The command line. Help and configuration errors come before Paddle loads."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fleetx import __version__
from fleetx.cli import corpus, generate, plan, scoring, serve, training, weights
from fleetx.cli.options import add_configuration
from fleetx.common.console import discard, printable
from fleetx.common.errors import BAD_INPUT, InputError, RankLostError, explain_os_error, first_line


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


COMMANDS = {
    "train": Command("Train a model, or resume its training.", add_configuration, training.train),
    "eval": Command(
        "Score a model on chats, pairs, labelled rows or text.",
        scoring.evaluate_arguments,
        scoring.evaluate,
    ),
    "generate": Command("Continue prompts.", generate.prompt_arguments, generate.generate),
    "chat": Command("Talk to a model in the terminal.", generate.chat_arguments, generate.chat),
    "serve": Command("Serve a model through OpenAI's API.", serve.add_arguments, serve.run),
    "predict": Command(
        "Add a classifier's predictions to a table.", scoring.predict_arguments, scoring.predict
    ),
    "compare": Command(
        "Show runs side by side: curves, results and settings.",
        training.compare_arguments,
        training.compare,
    ),
    "tokenizer": Command(
        "Train a byte-level BPE tokenizer.", corpus.tokenizer_arguments, corpus.tokenizer
    ),
    "preprocess": Command(
        "Turn a corpus into token files.", corpus.preprocess_arguments, corpus.preprocess
    ),
    "convert": Command(
        "Rewrite a model in another format.", weights.convert_arguments, weights.convert
    ),
    "export": Command(
        "Write a static graph for Paddle Inference.", weights.export_arguments, weights.export
    ),
    "inference": Command("Run an exported model.", generate.prompt_arguments, generate.inference),
    "plan": Command("List the layouts that fit, fastest first.", plan.add_arguments, plan.run),
    "verify": Command(
        "Check a parallel layout against one process, in a small copy.",
        training.verify_arguments,
        training.verify,
    ),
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
    for name, (summary, add_arguments, _) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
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
