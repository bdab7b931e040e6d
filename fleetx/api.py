"""The commands as functions. Each raises InputError for bad input."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetx.common import hub
from fleetx.common.console import hush_libraries, log
from fleetx.common.errors import InputError
from fleetx.common.files import json_line, write_keeping
from fleetx.common.machine import hush_paddle_import, world_size
from fleetx.config import Config, load_config
from fleetx.config.resolve import for_inference, require_training, resolve, with_options

if TYPE_CHECKING:
    from fleetx.data.finetuning.predictions import Prediction
    from fleetx.data.readers.formats import Reading
    from fleetx.engine.callbacks import Callback
    from fleetx.engine.module import Module
    from fleetx.engine.trainer import Outcome
    from fleetx.inference.completions import Completion, OnText, Prompt
    from fleetx.inference.language_model import LanguageModel

# What `evaluate` writes: one line of numbers.
_RESULTS = re.compile(rb'\{(".+": [-+.e\w]+, )?"(examples|adjusted_ppl)": .*}\n\Z')


def train(config: Config, callbacks: "Iterable[Callback]" = ()) -> "Outcome":
    """Runs or resumes the training that `config` describes.

    On rank 0, each callback is called with an `Event` for every report, evaluation and save.
    """
    began, callbacks = time.monotonic(), list(callbacks)
    if others := [callback for callback in callbacks if not callable(callback)]:
        raise InputError(f"a callback is a function of one fleetx.Event, unlike {others[0]!r}")
    require_training(config)
    _begin_command()
    from fleetx.engine.trainer import run_training
    from fleetx.objectives import module_class

    return run_training(module_class(config), config, None, callbacks, began)


def evaluate(config: Config) -> dict[str, float]:
    """Scores `Offline_Eval.eval_path`, or else the validation split. Also writes eval.json."""
    is_text = config.model.is_built_in and config.objective == "pretrain"
    is_offline = config.offline_eval.eval_path or is_text
    if is_offline:
        config = for_inference(config)
    else:
        _warn_of_weight_type(config, "the evaluation of a validation split")
    _begin_command()
    from fleetx.distributed.startup import started
    from fleetx.engine import output
    from fleetx.evaluation.splits import evaluate_finetuned, evaluate_own_module
    from fleetx.evaluation.text import GPTEvalModule

    with started(config) as layout:
        folder = config.output_folder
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


def predict(config: Config, source: str, reading: "Reading", output: Path) -> Path:
    """Copies a table, with a trained classifier's prediction for each row."""
    from fleetx.data.finetuning.predictions import require_table_name

    require_table_name(output)
    if not config.model.is_built_in:
        raise InputError(f"predict is for the built-in classifiers, not {config.model.module}")
    _warn_of_weight_type(config, "predictions")
    _begin_command()
    from fleetx.distributed.startup import started
    from fleetx.evaluation.prediction import predict_table

    with started(config) as layout:
        return predict_table(config, layout, source, reading, output)


def load_module(config: Config) -> "Module":
    """Your own module with the weights that `eval` would score, ready for inference."""
    if config.model.is_built_in:
        raise InputError("load_module is for your own modules; for GPTs, use generate")
    _begin_command()
    from fleetx.distributed.startup import start
    from fleetx.evaluation.splits import load_own_module

    config = config.updated({"Engine.mix_precision.enable": False})  # the caller has no autocast
    module = load_own_module(config, start(config)).module
    module.model.eval()
    return module


def load_model(source: str | os.PathLike[str] | Config, **generation: Any) -> "LanguageModel":
    """Loads a language model from a hub name, a run, a folder of weights, or a configuration.

    `generation` sets `seed` and keys of `Generation`, such as `weight_type`, for all its calls.
    """
    if not isinstance(source, Config) and Path(source).suffix.lower() in (".yaml", ".yml"):
        source = load_config(source)
    elif not isinstance(source, Config):
        keys = {"pretrained": os.fspath(source), "module": "GPTGenerationModule"}
        source = resolve(Config.model_validate({"Model": keys}), world_size())
    seed = generation.pop("seed", None)
    config = for_inference(source.replace(generation=with_options(source.generation, generation)))
    _begin_command()
    from fleetx.distributed.startup import start
    from fleetx.inference.language_model import LanguageModel

    return LanguageModel(config, start(config), seed)


def generate(config: Config, prompts: "Sequence[Prompt]") -> "list[Completion]":
    """`Generation.num_return_sequences` completions of each prompt, in the prompts' order."""
    return list(stream_completions(config, prompts))


def stream_completions(
    config: Config, prompts: "Sequence[Prompt]", on_text: "OnText | None" = None
) -> "Iterator[Completion]":
    """With several ranks, all continue the prompts that rank 0 was given."""
    config = for_inference(config)
    _begin_command()
    from fleetx.distributed.startup import started
    from fleetx.inference.completions import as_prompts
    from fleetx.inference.engine import InferenceEngine

    given = as_prompts(prompts)
    with started(config) as layout:
        engine = InferenceEngine(config, layout)
        yield from engine.generate(layout.control.on_first("the prompts", lambda: given), on_text)


def export(config: Config) -> Path:
    """Writes the weights that `generate` would use as a static graph. Returns its folder."""
    config = for_inference(config).updated({"Model.vocab_size_divisible_unit": 1})  # no padding
    _warn_of_weight_type(config, "an exported model")
    _begin_command(also_warnings=True)
    from fleetx.distributed.control.plane import ControlPlane
    from fleetx.inference.export.description import model_folder
    from fleetx.inference.export.writer import export_model
    from fleetx.models.setup import set_up_trained

    setup, folder = set_up_trained(config, ControlPlane(), classifier=None), model_folder(config)
    export_model(folder, setup)
    return folder


def infer(config: Config, prompts: "Sequence[Prompt]") -> "list[Completion | Prediction]":
    """Runs the exported model. A classifier takes a tab as the border within a pair of texts."""
    return list(stream_inferences(config, prompts))


def stream_inferences(
    config: Config, prompts: "Sequence[Prompt]", on_text: "OnText | None" = None
) -> "Iterator[Completion | Prediction]":
    from fleetx.inference.export.description import model_folder, read_description

    description = read_description(folder := model_folder(config))
    _warn_of_weight_type(config, "an exported model")
    _begin_command()
    from fleetx.inference.completions import as_prompts
    from fleetx.inference.export.runtime import ExportedModel

    given = as_prompts(prompts)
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
    dtype: str = "float32",
    revision: str | None = None,
    allow_differences: bool = False,
) -> None:
    """Rewrites any `Model.pretrained` as fleetx, hf, paddlenlp, gguf, peft, pdparams or gptc.

    A model that would behave otherwise in that format is refused without `allow_differences`.
    """
    _begin_command()
    from fleetx.checkpoint import conversion

    path = Path(target).expanduser()
    hub.use_revision(os.fspath(source), revision)
    conversion.convert(
        os.fspath(source), path, to, qkv, heads, tokenizer, vocab_size, dtype, allow_differences
    )


def _warn_of_weight_type(config: Config, work: str) -> None:
    if (weight_type := config.generation.weight_type) != "float32":
        log.warning(f"Generation.weight_type is {weight_type}, which has no effect on {work}")


def _begin_command(also_warnings: bool = False) -> None:
    hush_paddle_import(also_warnings)
    import paddle  # noqa: F401

    hush_libraries()
    hub.refresh()
