"""Talk to a model in the terminal."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fleetx import api
from fleetx.cli.options import add_configuration
from fleetx.cli.prompting import Printer
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.loader import load_config_for_one_process

if TYPE_CHECKING:
    from fleetx.inference.language_model import LanguageModel

_HELP = "/clear forgets the conversation, Ctrl-C breaks off an answer, and /exit or Ctrl-D ends"

Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")


def run(options: argparse.Namespace) -> int:
    model = api.load_model(load_config_for_one_process(options.config, options.override))
    if not model.engine.tokenizer.chat_template:
        log.warning("this model has no chat template, so it may never have learnt to chat")
    system = [{"role": "system", "content": options.system}] if options.system else []
    turns: Messages = []
    for line in _lines():
        if line.lower() in ("/exit", "/quit"):
            break
        if line.lower() == "/clear":
            turns = []
        elif line:
            try:
                asked = _fitting(model, system, [*turns, {"role": "user", "content": line}])
                turns = [*asked, {"role": "assistant", "content": _answer(model, system + asked)}]
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                log.error(str(error))
    return 0


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and the arrow keys)
        log.info(_HELP)
    with suppress(EOFError):
        while True:
            yield input("\n> " if is_terminal else "").strip()


def _fitting(model: "LanguageModel", system: Messages, turns: Messages) -> Messages:
    """Without as many of the first exchanges as it takes to leave room for an answer."""
    from fleetx.inference.completions import EncodedPrompt, TooLongError

    engine = model.engine
    for first in range(0, len(turns), 2):
        try:
            prompt = EncodedPrompt.of(
                system + turns[first:], engine.template, "the message", engine.positions
            )
        except TooLongError:
            if first + 1 == len(turns):
                raise
            continue
        room = min(prompt.wanted_tokens(model.config.generation), engine.positions // 4)
        if len(prompt.ids) + room <= engine.positions:
            break
    if first:
        log.warning(f"the model's positions are full, so it forgets {first} earlier messages")
    return turns[first:]


def _answer(model: "LanguageModel", messages: Messages) -> str:
    printer, text, is_cut = Printer(sys.stdout, labelled=False), "", False

    def show(_: str, so_far: str) -> None:
        nonlocal text
        printer.show("", text := so_far)

    try:
        answer = model.chat(messages, on_text=show, num_return_sequences=1)
        show("", answer.text)
        is_cut = answer.finish_reason == "length"
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if is_cut:
        log.info(f"the answer was cut off after {len(answer.token_ids):,} tokens")
    return text
