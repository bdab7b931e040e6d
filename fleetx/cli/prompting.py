"""Where `generate` and `inference` get their prompts, and how they print."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from fleetx.cli.options import add_configuration, add_reading, reading_of
from fleetx.common.console import printable
from fleetx.common.errors import InputError
from fleetx.config import Config

if TYPE_CHECKING:
    from fleetx.data.finetuning.predictions import Prediction
    from fleetx.inference.completions import Completion, OnText, Prompt

Answer = Callable[["list[Prompt]", "OnText | None"], Iterator[Any]]
_UNESCAPED = re.compile("[\x7f-\x9f\u2028\u2029]")  # controls and line breaks that JSON allows


def add_prompts(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)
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
        help="print a line per result: prompt, text, token_ids, score, finish_reason and "
        "reference, or a classifier's label",
    )


def print_results(options: argparse.Namespace, config: Config, answer: Answer) -> None:
    prompts, out = _prompts(options, config), sys.stdout
    if options.json:
        for result in answer(prompts, None):
            line = json.dumps(asdict(result), ensure_ascii=out.encoding.lower() != "utf-8")
            print(_UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", line), flush=True)
        return
    printer = Printer(out, labelled=len(prompts) * config.generation.num_return_sequences > 1)
    for result in answer(prompts, printer.show if out.isatty() else None):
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
