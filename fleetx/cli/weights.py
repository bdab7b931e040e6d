"""`convert`, `merge` and `export`."""

import argparse

from fleetx import api
from fleetx.cli.options import add_key, add_model, count, model_config
from fleetx.config.loader import load_config_for_one_process

_SHARED = ("dtype", "towers", "heads", "tokenizer", "allow_differences")  # by convert and merge


def convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a folder or a file")
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a new folder; for gguf, gguf-lora, pdparams and gptc, a file",
    )
    formats = ["fleetx", "hf", "paddlenlp", "gguf", "gguf-lora", "peft", "pdparams", "gptc"]
    parser.add_argument("--to", required=True, type=str.lower, choices=formats)
    parser.add_argument(
        "--dtype",
        type=str.lower,
        default="float32",
        choices=["float32", "float16", "bfloat16", "q8_0", "q4_0"],
        help="for hf, peft, gguf and gguf-lora; only gguf has q8_0 and q4_0 (default: float32)",
    )
    parser.add_argument(
        "--base",
        action="store_true",
        help="write a LoRA run's base as training saw it, without the adapter",
    )
    parser.add_argument("--revision", metavar="NAME", help="a hub model's branch, tag or commit")
    parser.add_argument(
        "--qkv",
        type=str.lower,
        choices=["fused", "unfused"],
        help="for paddlenlp and pdparams (default: as in the source, or fused)",
    )
    parser.add_argument(
        "--vocab-size", type=count, metavar="N", help="cut or pad the embedding to this many rows"
    )
    _add_shared(parser)


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--towers",
        metavar="MODEL",
        help="for hf, peft and fleetx: the multimodal model whose other towers go with the text "
        "tower, or none (default: the one that the source came from)",
    )
    parser.add_argument(
        "--heads",
        type=count,
        metavar="N",
        help="attention heads, which .pdparams files do not store",
    )
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="the one to write (default: the source's)"
    )
    parser.add_argument(
        "--allow-differences",
        action="store_true",
        help="write the model even if it will behave otherwise in that format",
    )


def convert(options: argparse.Namespace) -> int:
    """Rewrite a model in another format."""
    keys = (*_SHARED, "qkv", "vocab_size", "revision", "base")
    choices = {key: getattr(options, key) for key in keys}
    api.convert(options.source, options.target, options.to, **choices)
    print(f"wrote {options.target}")
    return 0


def merge_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="+", help="a hub name, a run, RUN:best, a folder or a file"
    )
    parser.add_argument("--output", required=True, metavar="TARGET", help="a new folder")
    parser.add_argument(
        "--weights",
        type=float,
        nargs="+",
        metavar="W",
        help="one for each model; they are divided by their sum (default: equal)",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        default="float32",
        choices=["float32", "float16", "bfloat16"],
        help="default: float32",
    )
    _add_shared(parser)


def merge(options: argparse.Namespace) -> int:
    """Average models of one shape, and write the result in Hugging Face's format."""
    choices = {key: getattr(options, key) for key in _SHARED}
    api.merge(options.models, options.output, options.weights, **choices)
    print(f"wrote {options.output}")
    return 0


def export_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    about = "default: exported, within a run, or else below ./output"
    add_key(parser, "--output", "FOLDER", "Inference.model_dir", about)


def export(options: argparse.Namespace) -> int:
    """Write a static graph for Paddle Inference."""
    print(f"wrote {api.export(model_config(options, load_config_for_one_process))}")
    return 0
