"""LLM training on PaddlePaddle. The public API is `__all__`, `fleetx.nn` and `fleetx.harness`."""

from importlib import import_module
from typing import Any

from fleetx.common.launcher import erase_logged_environment

__version__ = "0.2.0"

erase_logged_environment()  # on import, so that it happens before anything can fail

# Imported on first use, so that `--help` and configuration errors answer before Paddle loads.
_HOMES = {
    "Completion": "fleetx.inference.completions",
    "Config": "fleetx.config",
    "Dropout": "fleetx.nn",
    "Event": "fleetx.engine.callbacks",
    "InputError": "fleetx.common.errors",
    "LanguageModel": "fleetx.inference.language_model",
    "Losses": "fleetx.engine.module",
    "Module": "fleetx.engine.module",
    "Objective": "fleetx.objectives.objective",
    "Prediction": "fleetx.data.finetuning.predictions",
    "Samples": "fleetx.data.samples",
    "cache_folder": "fleetx.common.files",
    "convert": "fleetx.api",
    "evaluate": "fleetx.api",
    "export": "fleetx.api",
    "generate": "fleetx.api",
    "infer": "fleetx.api",
    "load_config": "fleetx.config",
    "load_model": "fleetx.api",
    "load_module": "fleetx.api",
    "merge": "fleetx.api",
    "prune": "fleetx.api",
    "read_rows": "fleetx.data.readers.tables",
    "sample_order": "fleetx.data.samples",
    "table_files": "fleetx.data.readers.tables",
    "train": "fleetx.api",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("fleetx.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'fleetx' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    """For tab completion, which would otherwise miss all that is not imported yet."""
    return [*__all__, "__version__", "nn"]
