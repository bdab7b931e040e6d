"""`generate`, `inference` and `chat`: where they get their prompts, and how they print."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from fleetx import api
from fleetx.cli.options import add_model, add_reading, model_config, reading_of
from fleetx.common.console import log, printable
from fleetx.common.errors import InputError
from fleetx.common.machine import is_first_rank
from fleetx.config import Config
from fleetx.config.loader import load_config_for_one_process

if TYPE_CHECKING:
    from fleetx.data.finetuning.predictions import Prediction
    from fleetx.inference.completions import Completion, OnText, Prompt
    from fleetx.inference.language_model import LanguageModel

Answer = Callable[[Config, "list[Prompt]", "OnText | None"], Iterator[Any]]
Messages = list[dict[str, str]]
_HELP = "/clear forgets the conversation, Ctrl-C breaks off an answer, and /exit or Ctrl-D ends"
_UNESCAPED = re.compile("[\x7f-\x9f\u2028\u2029]")  # controls and line breaks that JSON allows


def prompt_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--prompt", action="extend", nargs="+", default=[], metavar="TEXT", help="may be repeated"
    )
    parser.add_argument(
        "--prompt-file",
        metavar="FILE",
        help="a prompt per line, or rows as finetuning takes them, whose final answers are cut "
        "off; - is standard input, which is also read if no prompt is given",
    )
    add_reading(parser)
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a line per result: prompt, text, token_ids, score, finish_reason, "
        "reference and reasoning, or a classifier's label",
    )


def generate(options: argparse.Namespace) -> int:
    """Continue prompts."""
    config = model_config(options)
    if is_first_rank():
        _print_results(options, config, api.stream_completions)
    else:
        list(api.stream_completions(config, []))
    return 0


def inference(options: argparse.Namespace) -> int:
    """Run an exported model."""
    config = model_config(options, load_config_for_one_process)
    _print_results(options, config, api.stream_inferences)
    return 0


def _print_results(options: argparse.Namespace, config: Config, answer: Answer) -> None:
    prompts, out = _prompts(options, config), sys.stdout
    if options.json:
        for result in answer(config, prompts, None):
            line = json.dumps(asdict(result), ensure_ascii=out.encoding.lower() != "utf-8")
            print(_UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", line), flush=True)
        return
    printer = Printer(out, labelled=len(prompts) * config.generation.num_return_sequences > 1)
    for result in answer(config, prompts, printer.show if out.isatty() else None):
        (printer.label if hasattr(result, "label") else printer.finish)(result)


class Printer:
    """Prints each prompt with its continuation, as that grows."""

    def __init__(self, out: TextIO, labelled: bool) -> None:
        self._out, self._labelled, self._shown, self._count = out, labelled, 0, 0

    def show(self, prompt: str, text: str) -> None:
        self._write((prompt + text)[self._shown :])
        self._shown = len(prompt + text)

    def finish(self, completion: "Completion") -> None:
        self.show(completion.prompt, completion.text)
        self._shown, self._count = 0, self._count + 1
        self._write("\n")
        if completion.reasoning:
            self._write(f"--- reasoning: {completion.reasoning}\n")
        if completion.reference is not None:
            self._write(f"--- reference: {completion.reference}\n")
        if self._labelled:
            self._write(f"--- end of sequence {self._count}, score {completion.score:.3f}\n")

    def label(self, prediction: "Prediction") -> None:
        shares = prediction.probabilities.values()
        cells = [str(prediction.label), *([f"{max(shares):.4f}"] if shares else [])]
        self._write("\t".join([*cells, prediction.prompt]) + "\n")

    def _write(self, text: str) -> None:
        # A pipe may lead to a terminal too, but what is saved keeps its Windows line ends.
        text = (
            printable(text) if self._out.isatty() else "\r".join(map(printable, text.split("\r")))
        )
        encoding = self._out.encoding
        print(text.encode(encoding, "replace").decode(encoding), end="", file=self._out, flush=True)


def _prompts(options: argparse.Namespace, config: Config) -> "list[Prompt]":
    from fleetx.data.finetuning.glue import task_of
    from fleetx.data.readers.prompts import read_prompts

    dataset = config.data.train.dataset
    columns = task_of(dataset).texts if dataset.rows == "labelled" else ()
    reading = reading_of(options, dataset.text_field)
    read = partial(read_prompts, reading=reading, columns=columns, dataset=dataset)
    try:  # whatever the locale
        prompts: list[Prompt] = [os.fsencode(prompt).decode() for prompt in options.prompt]
    except UnicodeError:
        raise InputError("a --prompt is not valid UTF-8") from None
    if options.prompt_file:
        return [*prompts, *read(options.prompt_file)]
    if not prompts and sys.stdin.isatty():
        raise InputError(
            'there is no prompt; pass --prompt TEXT, or --prompt "" to start from nothing'
        )
    return prompts or [*read("-")]


def chat_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")


def chat(options: argparse.Namespace) -> int:
    """Talk to a model in the terminal."""
    model = api.load_model(model_config(options, load_config_for_one_process))
    if not model.engine.tokenizer.chat_template:
        log.warning("this model has no chat template, so it may never have learnt to chat")
    system = [{"role": "system", "content": options.system}] if options.system else []
    turns: Messages = []
    for line in _typed_lines():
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


def _typed_lines() -> Iterator[str]:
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
