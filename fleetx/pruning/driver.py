"""Ranks a model's parts on some data, writes the smaller model, and compares the two."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fleetx.checkpoint import conversion
from fleetx.checkpoint.formats.huggingface import DTYPES
from fleetx.checkpoint.pretrained import finite
from fleetx.checkpoint.pruned import Ranking, pruned
from fleetx.checkpoint.source import Making, Pretrained
from fleetx.common.console import log, progress_bar
from fleetx.common.errors import InputError, counted, either
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import free_unused_models
from fleetx.common.urls import hidden
from fleetx.config import Config
from fleetx.config.compress_section import CompressConfig
from fleetx.config.layouts import check_layout
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.resolve import for_inference
from fleetx.config.transformer import with_architecture
from fleetx.data.finetuning.packing import Example, PackedBatch
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.distributed.precision import settle_precision
from fleetx.distributed.startup import started
from fleetx.evaluation.rows import with_data
from fleetx.inference.decoder import running
from fleetx.inference.loading import inference_types, load_transformer, type_as_stored
from fleetx.models.setup import ModelSetup, set_up_trained
from fleetx.nn.context import context_of
from fleetx.pruning.importance import Activations
from fleetx.pruning.samples import Calibration, read_samples
from fleetx.pruning.sizes import Sizes, Target, sizes_of
from fleetx.spec.transformer import TransformerSpec

Figures = dict[str, float]
_BATCH_TOKENS = 2048


class Output(NamedTuple):
    folder: Path
    dtype: str | None  # if None, the original's
    allow_differences: bool  # as for `convert`


def prune(
    config: Config, data: str, wanted: Sizes, count: int, output: Output
) -> dict[str, Figures]:
    """Ranks on `count` samples. Returns the figures `before` and `after`."""
    for name, size in {**wanted, "samples": count}.items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} is {size!r}, but should be a whole number above 0")
    if output.dtype not in (None, *DTYPES):
        raise InputError(f"dtype is {output.dtype!r}; use {either(DTYPES)}")
    scoring = with_data(config, data, "train")
    with started(config := for_inference(config)) as layout:
        control = layout.control
        control.on_first("the check of the target", partial(_require_usable, output.folder))
        setup = set_up_trained(config, control, classifier=None)
        stored = _language_model(setup)
        target = Target(stored, wanted)
        check_layout(setup.config, control.size, target.example)
        if not output.allow_differences:
            conversion.require_savable(replace(stored, spec=target.example), setup.tokenizer)
        samples = read_samples(scoring, setup, hidden(data), count, control)
        agree(control, "the samples", {"their checksum": samples.checksum})
        log.info(samples.describe())

        smaller, losses = _ranked_and_cut(stored, target, samples, setup, layout)
        settings = {f"Model.{key}": size for key, size in wanted.items()}
        results = {f"loss_{when}": loss for when, loss in losses.items()}
        made = Making("prune", (stored,), settings | {"samples": len(samples.ranked)}, results)
        save = partial(_save, replace(smaller, made=made, lineage=None), output, setup.tokenizer)
        control.on_first("the writing of the model", save)
    models = {"before": stored, "after": smaller}
    return {when: _costs(x.spec) | {"loss": losses[when]} for when, x in models.items()}


def _require_usable(folder: Path) -> None:
    conversion.require_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        raise InputError(f"cannot write {folder}, since {folder.parent} is read-only")


def _language_model(setup: ModelSetup) -> Pretrained:
    assert setup.pretrained
    stored, name = finite(setup.pretrained), setup.pretrained.weights.location
    if stored.classes:
        raise InputError(f"{name} is a classifier; prune its base, and train that again")
    if stored.spec.moe and not stored.spec.family.moe:
        raise InputError(
            f"transformers has no {stored.spec.family.title} with experts, as {name} is"
        )
    if stored.towers:
        log.warning(f"the other towers of {name} are left out, since only text ranks its parts")
    return replace(stored, spec=setup.spec, towers=None)  # with any keys that the user has changed


def _ranked_and_cut(
    stored: Pretrained, target: Target, samples: Calibration, setup: ModelSetup, layout: Layout
) -> tuple[Pretrained, Figures]:
    """With the losses before and after."""
    wished, scored = setup.config.generation.weight_type, samples.held_out or samples.ranked
    model = LoadedModel(setup if wished else setup.as_trained(), layout, wished)
    ranking = model.ranking(stored, target.example, samples.ranked)
    before, weight_type = model.loss(scored), model.weight_type
    del model
    free_unused_models()  # so that the two are never in memory together

    blocks = target.best_blocks(ranking.scores("blocks", 0))
    if gone := sorted({*range(stored.spec.num_layers)} - {*blocks}):
        log.info(f"removing {counted(len(gone), 'block')}: {', '.join(map(str, gone))}")
    smaller = pruned(stored, target.with_blocks(blocks), ranking, blocks)
    after = LoadedModel(_set_up_as(smaller, setup), layout, weight_type).loss(scored)
    return smaller, {"before": before, "after": after}


def _save(model: Pretrained, output: Output, tokenizer: Tokenizer | None) -> None:
    own = model.dtypes[0] if len(model.dtypes) == 1 and model.dtypes[0] in DTYPES else "float32"
    dtype = output.dtype or own
    conversion.save(model, output.folder, "hf", dtype, tokenizer, output.allow_differences)


class LoadedModel:
    """Held as `eval` would hold it. Data-parallel ranks share the samples."""

    def __init__(self, setup: ModelSetup, layout: Layout, weight_type: str | None) -> None:
        config, precision = setup.config, PrecisionPolicy()
        self.weight_type = weight_type or type_as_stored(setup)
        if on_gpu() and self.weight_type != "bfloat16":
            precision = settle_precision(config.engine.mix_precision, setup.spec, layout.control)
        types = inference_types(
            setup, layout, precision, self.weight_type, "Generation.weight_type"
        )
        setup.require_room_for_weights(layout, types)
        log.info(f"loading in {self.weight_type}: {setup.describe()['model']}")
        self._model, self._precision = load_transformer(setup, layout, types), types.precision

    def ranking(
        self, stored: Pretrained, smaller: TransformerSpec, samples: Sequence[Example]
    ) -> Ranking:
        if len(samples) < (ranks := self._model.layout.dp.size):
            raise InputError(f"there are fewer samples than the {ranks} data-parallel ranks")
        activations = Activations(self._model, smaller)
        with activations.measuring():
            for batch in self._batches(samples, "ranking"):
                self._model(batch.tokens[None], context_of(batch))
        return activations.ranking(stored)

    def loss(self, samples: Sequence[Example]) -> float:
        model, sums = self._model, []
        for batch in self._batches(samples, "scoring"):
            hidden = model.forward_at(batch.tokens[None], batch.scored, context_of(batch))
            sums.append(float(model.scores(hidden, batch.targets.astype("int64"))[0].sum()))
        total = sum(model.layout.gather_lists("the end of the scoring", sums))
        return -total / sum(len(example.targets) for example in samples)

    def _batches(self, samples: Sequence[Example], title: str) -> Iterator[PackedBatch]:
        copies = self._model.layout.of_experts  # ranks that divide the experts take the same ones
        own = samples[copies.data_rank :: copies.data_ranks]
        step = max(1, _BATCH_TOKENS // max(len(example.tokens) for example in samples))
        with progress_bar(title) as on_progress, running(self._precision):
            for first in range(0, len(own), step):
                heartbeat.begin(f"{title} sample {first + 1}")
                on_progress(first / len(own))
                yield PackedBatch.of({0: own[first : first + step]}, 1, 1)


def _set_up_as(smaller: Pretrained, original: ModelSetup) -> ModelSetup:
    keys = with_architecture(original.config.model, smaller.spec)
    config = original.config.replace(model=keys, compress=CompressConfig())
    return replace(original, config=config, pretrained=smaller)


def _costs(spec: TransformerSpec) -> Figures:
    """A decoded token takes so many operations, and adds so many values to the cache."""
    cached = sum(x.size * x.block.mixer.cached_values(1) for x in spec.block_kinds)
    return sizes_of(spec) | {
        "weights": spec.parameter_count(),
        "flops_per_token": round(spec.flops_per_token(1) / 3),  # that counts backward too
        "cache_per_token": int(cached),
    }
