"""The commands as functions. Each raises InputError for bad input."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.files import json_line, write_keeping
from fleetx.common.machine import hush_paddle_import
from fleetx.config import Config
from fleetx.config.resolve import for_inference, require_training

if TYPE_CHECKING:
    from fleetx.data.predictions import Prediction
    from fleetx.engine.module import Module
    from fleetx.engine.trainer import Outcome
    from fleetx.generation.completions import Completion, OnText

# What `evaluate` writes: one line of numbers.
_RESULTS = re.compile(rb'\{(".+": [-+.e\w]+, )?"(examples|adjusted_ppl)": .*}\n\Z')


def train(config: Config) -> "Outcome":
    """Runs or resumes the training that `config` describes."""
    require_training(config)
    _import_paddle()
    from fleetx.modules import run_training

    return run_training(config)


def evaluate(config: Config) -> dict[str, float]:
    """Scores `Offline_Eval.eval_path`, or else the validation split. Also writes eval.json."""
    is_text = config.model.is_built_in and config.data.train.dataset.name == "GPTDataset"
    is_offline = config.offline_eval.eval_path or is_text
    config = for_inference(config) if is_offline else config.model_copy(deep=True)
    _import_paddle()
    from fleetx.distributed.startup import started
    from fleetx.engine import output
    from fleetx.modules.finetuned_eval import evaluate_finetuned
    from fleetx.modules.offline_eval import GPTEvalModule
    from fleetx.modules.own_module import evaluate_own_module

    with started(config) as layout:
        folder = output.output_folder(config)
        module = GPTEvalModule(config, layout) if is_offline else None
        layout.control.on_first(
            "the check of the output folder", lambda: output.require_writable(folder)
        )
        score_split = evaluate_finetuned if config.model.is_built_in else evaluate_own_module
        results = module.run() if module else score_split(config, layout)
        if layout.world.rank == 0:
            path = write_keeping(folder / "eval.json", json_line(results).encode(), _RESULTS.match)
            if path.name != "eval.json":
                log.info(f"{folder / 'eval.json'} is not from fleetx, so the results are in {path}")
    return results


def load_module(config: Config) -> "Module":
    """Your own module with the weights that `eval` would score, ready for inference."""
    if config.model.is_built_in:
        raise InputError(f"load_module is for your own modules; {config.model.module} has generate")
    _import_paddle()
    from fleetx.distributed.startup import start
    from fleetx.modules.own_module import trained_network

    config = config.model_copy(deep=True)
    config.engine.mix_precision.enable = False  # the caller's passes have no autocast
    module = trained_network(config, start(config)).module
    module.model.eval()
    return module


def generate(config: Config, prompts: Sequence[str]) -> "list[Completion]":
    """`Generation.num_return_sequences` completions of each prompt, in the prompts' order."""
    return list(stream_completions(config, prompts))


def stream_completions(
    config: Config, prompts: Sequence[str], on_text: "OnText | None" = None
) -> "Iterator[Completion]":
    """With several ranks, all continue the prompts that rank 0 was given."""
    config = for_inference(config)
    _import_paddle()
    from fleetx.distributed.startup import started
    from fleetx.modules.generation import GPTGenerationModule

    given = [prompts] if isinstance(prompts, str) else list(prompts)
    with started(config) as layout:
        module = GPTGenerationModule(config, layout)
        yield from module.run(layout.control.on_first("the prompts", lambda: given), on_text)


def export(config: Config) -> Path:
    """Writes the weights that `generate` would use as a static graph. Returns its folder."""
    config = for_inference(config)
    config.model.vocab_size_divisible_unit = 1  # the graph has no padding
    _import_paddle(also_warnings=True)
    from fleetx.deployment.description import model_folder
    from fleetx.deployment.export import export_model
    from fleetx.distributed.control.plane import ControlPlane
    from fleetx.modules.trained_weights import trained_setup

    setup, folder = trained_setup(config, ControlPlane(), classifier=None), model_folder(config)
    assert setup.pretrained
    log.info(f"exporting {setup.pretrained.weights.location}")
    export_model(folder, config, setup.pretrained, setup.tokenizer())
    return folder


def infer(config: Config, prompts: Sequence[str]) -> "list[Completion | Prediction]":
    """Runs the exported model. A classifier takes a tab as the border within a pair of texts."""
    return list(stream_inferences(config, prompts))


def stream_inferences(
    config: Config, prompts: Sequence[str], on_text: "OnText | None" = None
) -> "Iterator[Completion | Prediction]":
    from fleetx.deployment.description import model_folder, read_description

    description = read_description(folder := model_folder(config))
    _import_paddle()
    from fleetx.deployment.runtime import ExportedModel

    given = [prompts] if isinstance(prompts, str) else list(prompts)
    return ExportedModel(folder, description, config).run(given, on_text)


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    to: str,
    *,
    qkv: str | None = None,
    heads: int | None = None,
    tokenizer: str | None = None,
    vocab_size: int | None = None,
) -> None:
    """Rewrites what `Model.pretrained` reads as fleetx, hf, paddlenlp, pdparams or gptc."""
    _import_paddle()
    from fleetx.checkpoint import conversion

    path = Path(target).expanduser()
    conversion.convert(os.fspath(source), path, to, qkv, heads, tokenizer, vocab_size)


def _import_paddle(also_warnings: bool = False) -> None:
    hush_paddle_import(also_warnings)
    import paddle  # noqa: F401

    hush_libraries()
