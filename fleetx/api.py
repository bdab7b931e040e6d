"""The commands as functions. Each raises InputError for bad input.

A `config` is a `Config`, a YAML file, a recipe's name or a mapping. Except for `train` it may also
be a model: a hub name, a run, `RUN:best`, a folder or a file.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetx.common import hub
from fleetx.common.console import hush_libraries
from fleetx.common.errors import InputError, clear_library_frames
from fleetx.common.machine import free_unused_models, hush_paddle_import, lasting_objects
from fleetx.common.urls import output_path
from fleetx.config import Config, load_config
from fleetx.config.document import shipped_configs
from fleetx.config.inputs import with_inputs
from fleetx.config.loader import Source, load_config_for_one_process, read_config
from fleetx.config.resolve import for_inference, require_training, warn_of_weight_type, with_options

if TYPE_CHECKING:
    from fleetx.checkpoint.lookup import Loader
    from fleetx.data.finetuning.predictions import Prediction
    from fleetx.data.readers.formats import Reading
    from fleetx.engine.callbacks import Callback, Outcome
    from fleetx.engine.module import Module
    from fleetx.inference.completions import Completion, OnText, Prompt
    from fleetx.inference.language_model import LanguageModel


def train(
    config: Config | Source,
    callbacks: "Iterable[Callback]" = (),
    *,
    data: Any = None,
    eval_data: Any = None,
) -> "Outcome":
    """Runs or resumes the training that `config` describes.

    `data` and `eval_data` take the place of the `input_dir` of `Data.Train` and `Data.Eval`. Each
    is a list of dicts, a `datasets.Dataset`, a pandas or Arrow table, or a path. The output folder
    keeps a copy of such rows, and all ranks must give the same ones.

    On rank 0, each callback is called with an `Event` for every report, evaluation and save.
    """
    began, callbacks = time.monotonic(), list(callbacks)
    if others := [callback for callback in callbacks if not callable(callback)]:
        raise InputError(
            f"a callback is a function of one fleetx.Event, unlike {others[0]!r:.80}; rows go in "
            "data="
        )
    with _freeing_memory(), _with_data(config, data, eval_data) as config:
        require_training(config)
        dataset = config.data.train.dataset
        if config.model.is_built_in and dataset.rows != "text" and not dataset.input_dir:
            raise InputError(
                "the run has no data; name it with --data PATH, or in Data.Train.dataset.input_dir"
                ". In Python, pass data=ROWS"
            )
        _begin_command()
        from fleetx.engine.trainer import run_training
        from fleetx.objectives import module_class

        return run_training(module_class(config), config, None, callbacks, began)


def evaluate(config: Config | Source, data: Any = None) -> dict[str, float]:
    """Scores `data`, or else `Offline_Eval.eval_path` or the validation split. Writes eval.json.

    `data` is a path, or rows as `train` takes them.
    """
    from fleetx.data.given import as_temporary_path

    config = as_config(config, with_splits=data is None)
    scored = nullcontext() if data is None else as_temporary_path("data", data)
    with _freeing_memory(), scored as path:
        _begin_command()
        from fleetx.evaluation.driver import score

        return score(config, path)


def predict(config: Config, source: str, reading: "Reading", output: Path) -> Path:
    """Copies a table, with a trained classifier's prediction for each row."""
    from fleetx.data.finetuning.predictions import require_table_name

    require_table_name(output)
    if not config.model.is_built_in:
        raise InputError(f"predict is for the built-in classifiers, not {config.model.module}")
    warn_of_weight_type(config, "predictions")
    _begin_command()
    from fleetx.distributed.startup import started
    from fleetx.evaluation.driver import predict_table

    with started(config) as layout:
        return predict_table(config, layout, source, reading, output)


def load_module(config: Config | Source) -> "Module":
    """Your own module with the weights that `eval` would score, ready for inference."""
    if (config := as_config(config)).model.is_built_in:
        raise InputError("load_module is for your own Model.module; for others, use load_model")
    _begin_command()
    from fleetx.distributed.startup import start
    from fleetx.evaluation.driver import loaded, own_module

    config = config.updated({"Engine.mix_precision.enable": False})  # the caller has no autocast
    module = loaded(own_module(config, start(config))).module
    module.model.eval()
    return module


def load_model(source: Config | Source, **generation: Any) -> "LanguageModel":
    """Loads a language model, to keep it in memory.

    `generation` sets `seed` and keys of `Generation`, such as `weight_type`, for all its calls.
    """
    config, seed = as_config(source), generation.pop("seed", None)
    config = for_inference(config.replace(generation=with_options(config.generation, generation)))
    _begin_command()
    from fleetx.distributed.startup import start
    from fleetx.inference.language_model import LanguageModel

    return LanguageModel(config, start(config), seed)


def generate(config: Config | Source, prompts: "Sequence[Prompt]") -> "list[Completion]":
    """`Generation.num_return_sequences` completions of each prompt, in the prompts' order."""
    return list(stream_completions(as_config(config), prompts))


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


def export(config: Config | Source, output: str | os.PathLike[str] | None = None) -> Path:
    """Writes the weights that `generate` would use as a static graph. Returns its folder."""
    config = as_config(config, load=load_config_for_one_process)
    if output:
        config = config.updated({"Inference.model_dir": os.fspath(output)})
    config = for_inference(config).updated({"Model.vocab_size_divisible_unit": 1})  # no padding
    warn_of_weight_type(config, "an exported model")
    _begin_command(also_warnings=True)
    from fleetx.distributed.control.plane import ControlPlane
    from fleetx.inference.export.description import model_folder
    from fleetx.inference.export.writer import export_model
    from fleetx.models.setup import set_up_trained

    setup, folder = set_up_trained(config, ControlPlane(), classifier=None), model_folder(config)
    export_model(folder, setup)
    return folder


def infer(config: Config | Source, prompts: "Sequence[Prompt]") -> "list[Completion | Prediction]":
    """Runs the exported model. A classifier takes a tab as the border within a pair of texts."""
    return list(stream_inferences(as_config(config, load=load_config_for_one_process), prompts))


def stream_inferences(
    config: Config, prompts: "Sequence[Prompt]", on_text: "OnText | None" = None
) -> "Iterator[Completion | Prediction]":
    from fleetx.checkpoint.lookup import is_named_alone
    from fleetx.inference.export.description import exported_files, model_folder, read_description

    named = Path(config.model.pretrained or "").expanduser()
    folder = named if is_named_alone(config) and exported_files(named) else model_folder(config)
    description = read_description(folder)
    warn_of_weight_type(config, "an exported model")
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
    base: bool = False,
    towers: str | os.PathLike[str] | None = None,
) -> None:
    """Rewrites any `Model.pretrained` in another format.

    `to` is fleetx, hf, paddlenlp, gguf, pdparams or gptc, or for an adapter peft or gguf-lora.
    With `base`, a LoRA run is written without its adapter, as training saw it.
    `towers` names the multimodal model whose other towers go beside the text tower, or is "none".
    A model that would behave otherwise in that format is refused without `allow_differences`.
    """
    _begin_without_paddle()
    from fleetx.checkpoint import conversion

    name, path = os.fspath(source), output_path(target)
    towers_of = None if towers is None else os.fspath(towers)
    hub.use_revision(name, revision)
    conversion.convert(
        name, path, to, qkv, heads, tokenizer, vocab_size, dtype, allow_differences, base, towers_of
    )


def merge(
    models: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    weights: Sequence[float] | None = None,
    *,
    heads: int | None = None,
    tokenizer: str | None = None,
    dtype: str = "float32",
    allow_differences: bool = False,
    towers: str | os.PathLike[str] | None = None,
) -> None:
    """Writes the weighted mean of models of one shape, in Hugging Face's format.

    The weights are divided by their sum. The keywords are those of `convert`.
    """
    _begin_without_paddle()
    from fleetx.checkpoint import merging

    names = [os.fspath(x) for x in ([models] if isinstance(models, str | os.PathLike) else models)]
    path, towers_of = output_path(output), None if towers is None else os.fspath(towers)
    merging.merge(names, path, weights, heads, tokenizer, dtype, allow_differences, towers_of)


def prune(
    config: Config | Source,
    target: str | os.PathLike[str],
    data: Any,
    *,
    ffn_hidden_size: int | None = None,
    num_key_value_heads: int | None = None,
    hidden_size: int | None = None,
    num_layers: int | None = None,
    samples: int = 1000,
    dtype: str | None = None,
    allow_differences: bool = False,
) -> dict[str, dict[str, float]]:
    """Writes a model of these sizes in Hugging Face's format, from the parts that matter on `data`.

    `data` is a path or rows. Returns the sizes, the costs and the loss, as `before` and `after`.
    """
    config = as_config(config)
    _begin_command()
    from fleetx.data.given import as_temporary_path
    from fleetx.pruning import driver, sizes

    given = zip(
        sizes.KEYS, [ffn_hidden_size, num_key_value_heads, hidden_size, num_layers], strict=True
    )
    wanted = {key: size for key, size in given if size is not None}
    output = driver.Output(output_path(target), dtype, allow_differences)
    with _freeing_memory(), as_temporary_path("data", data) as path:
        return driver.prune(config, path, wanted, samples, output)


def as_config(
    source: Config | Source,
    overrides: Sequence[str] = (),
    load: "Loader" = load_config,
    with_splits: bool = False,
) -> Config:
    """Tells a configuration from a model. A run that is named like a recipe is the run."""
    from fleetx.checkpoint.lookup import config_of_model

    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return load(source, overrides)
    name = os.fspath(source)
    is_recipe = name in shipped_configs() and not Path(name).exists()
    if is_recipe or name.lower().endswith((".yaml", ".yml")):
        return load(name, overrides)
    return config_of_model(name, overrides, load, with_splits)


@contextmanager
def _with_data(config: Config | Source, data: Any, eval_data: Any) -> Iterator[Config]:
    from fleetx.data.given import as_path
    from fleetx.data.kinds import with_rows_of_data

    _begin_without_paddle()  # the kind of rows may have to be asked of a server
    paths = {}
    with ExitStack() as stack:
        for section, name, given in ("Train", "data", data), ("Eval", "eval_data", eval_data):
            if given is not None:
                written = config if isinstance(config, Config) else read_config(config, [])
                paths[section] = stack.enter_context(as_path(name, given, written.output_folder))
        yield with_rows_of_data(with_inputs(config, paths))


@contextmanager
def _freeing_memory() -> Iterator[None]:
    """Also after an error, whose traceback a notebook keeps. A user's frames stay whole."""
    try:
        yield
    except BaseException as error:
        clear_library_frames(error)
        raise
    finally:
        free_unused_models()


def _begin_command(also_warnings: bool = False) -> None:
    free_unused_models()
    hush_paddle_import(also_warnings)
    with lasting_objects():
        import paddle  # noqa: F401

    _begin_without_paddle()


def _begin_without_paddle() -> None:
    hush_libraries()
    hub.refresh()
