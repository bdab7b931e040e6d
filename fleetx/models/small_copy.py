"""For `verify`: a small transformer with synthetic data and weights, so that it needs no files."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import native
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.data_section import SourceConfig
from fleetx.config.model_section import ModelConfig
from fleetx.config.objective_sections import MetricConfig
from fleetx.config.objectives import TEACHER
from fleetx.config.parallel import Degrees
from fleetx.config.transformer import transformer_spec, with_architecture
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.metrics import asks_for_regression
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import normal_values
from fleetx.models.frozen_setup import teacher_without_weights
from fleetx.models.setup import without_weights
from fleetx.spec.transformer import TransformerSpec

_WORDS = ("a", "to", "the", "red", "fish", "swims", "é", "42")
_ROWS = 400
_ANSWER = 4  # tokens that the model writes
_TEACHER_STD = 0.1  # two nearly even distributions would differ by little but rounding
_OPENING = "the fish"  # of most prompts, and long enough to be shared


def small_transformer(config: Config, folder: Path) -> Config:
    tokenizer, degrees = ByteTokenizer(), Degrees.of(config)
    try:
        whole = transformer_spec(without_weights(config))
    except InputError as error:  # they may be on the cluster alone
        if "architecture" not in config.model.model_fields_set:
            raise InputError(
                f"{error}. To verify without those weights, describe their model with "
                "Model.architecture and its keys"
            ) from None
        log.info(f"{error}. The small copy has the architecture that the Model keys give")
        whole = transformer_spec(config)
    spec, teacher = _shrunk(whole, config), config.model.teacher and _small_teacher(config, whole)
    config = config.replace(model=with_architecture(config.model, spec))
    keys: dict[str, object] = dict.fromkeys(["Model.revision", "Model.chat_template"])
    keys["Engine.sample_prompts"] = ["a"] if config.engine.sample_prompts else []
    keys["Model.tokenizer"] = tokenizer.name
    keys["Compress.Prune.enable"] = False  # it is a copy of the pruned model
    keys["Model.vocab_size_divisible_unit"] = spec.vocab_size_divisible_unit
    if spec.key_sources and degrees.pp > 1:  # even chunks may suit the model, but not its copy
        keys["Distributed.pp_layers"] = "auto"
    if config.model.answer_metric:  # the user's functions would not know the synthetic rows
        keys["Model.metric"] = None
    if grpo := config.model.grpo:
        rewards = [f"{__name__}.{synthetic_reward.__name__}"]
        keys["Model.grpo"] = grpo.replace(rewards=rewards, reward_weights=None)
        keys["Model.grpo.mask_truncated_completions"] = False  # a random model never stops
    if grpo or (config.model.distill and config.model.distill.on_policy):
        keys["Generation"] = config.generation.replace(max_dec_len=_ANSWER, min_dec_len=0, stop=[])
    if teacher:
        native.write(folder / "teacher", _random_model(teacher, seed=1), tokenizer)
        keys |= {TEACHER: str(folder / "teacher"), "Model.teacher.revision": None}
    if spec.lora:
        keys["Model.lora.rank"] = spec.lora.rank
    if quantization := config.quantization:
        skipped = list(quantization.skip_tensor_map.values())
        keys["Compress.Quantization"] = quantization.replace(
            # With fewer bits, a sum that differs in its last digit may round to another level.
            activation_bits=16,
            skip_tensor_map={"block_0": skipped[0]} if skipped else {},
        )
    if config.model.pretrained:
        base = replace(spec, num_classes=None, lora=None)
        native.write(folder / "pretrained", _random_model(base), tokenizer)
        keys["Model.pretrained"] = str(folder / "pretrained")
    return with_synthetic_data(config.updated(keys), folder / "data")


def _shrunk(whole: TransformerSpec, config: Config) -> TransformerSpec:
    degrees = Degrees.of(config)
    spec = replace(whole.shrunk(degrees.chunks), vocab_size=ByteTokenizer().vocab_size)
    if spec.moe and config.engine.mix_precision.enable:
        # Rounding would send a few tokens to other experts, so all go to all.
        every = replace(spec.moe, top_k=spec.moe.num_experts, topk_group=spec.moe.n_group)
        spec = replace(spec, moe=every)
    if whole.key_value_heads % degrees.mp:  # ranks then share key heads, which is other code
        spec = replace(spec, num_key_value_heads=1)
    return spec


def _small_teacher(config: Config, student: TransformerSpec) -> TransformerSpec:
    try:
        sizes = teacher_without_weights(config)
    except InputError as error:  # it may be on the cluster alone
        log.info(f"{error}. The small teacher has the student's architecture")
        sizes = None
    whole = sizes.spec if sizes else student
    assert isinstance(whole, TransformerSpec)
    return replace(_shrunk(whole, config), lora=None, initializer_range=_TEACHER_STD)


def synthetic_reward(completion_ids: list[list[int]]) -> list[int]:
    return [sum(ids) % 3 for ids in completion_ids]


def _random_model(spec: TransformerSpec, seed: int = 0) -> Pretrained:
    tensors = spec.tensors()

    def read(shard: Shard) -> np.ndarray:
        if (tensor := tensors[shard.name]).std:
            return normal_values(shard, seed, tensor.std, tensor.mean)
        return np.full(shard.shape, tensor.role == "norm", np.float32)

    return Pretrained(Computed("random weights", spec.shapes(), read), spec)


def with_synthetic_data(config: Config, folder: Path) -> Config:
    """Writes the files into `folder`. Its samples are as long as the model allows."""
    dataset, chance = config.data.train.dataset, random.Random(0)
    task = glue.task_of(dataset)

    def text(most_words: int) -> str:
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, most_words)))

    def prompt(most_words: int) -> str:
        return (_OPENING if chance.random() < 0.7 else "") + text(most_words)

    def record() -> dict[str, str]:
        if dataset.rows == "text":
            return {dataset.text_field: text(20)}
        answers = (
            ["chosen", "rejected"] if dataset.rows == "preferences" else [dataset.response_field]
        )
        return {dataset.prompt_field: prompt(1)} | {field: text(2) for field in answers}

    def reading(sources: list[SourceConfig]) -> Config:
        split = None if task.is_glue else [8.0, 1.0, 1.0]
        unset = dict.fromkeys(["max_examples", "dtype", "max_seq_len"])
        train = dataset.replace(input_dir=sources, split=split, **unset)
        return config.updated({"Data.Train.dataset": train, "Data.Eval": None, "Data.Test": None})

    folder.mkdir()
    if dataset.rows == "labelled":
        labels = _labels(config.model, task)
        rows = [[*(prompt(2) for _ in task.texts), chance.choice(labels)] for _ in range(_ROWS)]
        for name in ("train", task.dev) if task.is_glue else ("train",):
            with (folder / f"{name}.tsv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, delimiter="\t").writerows([[*task.texts, task.label], *rows])
        return reading([SourceConfig(path=str(folder))])
    weights = [source.weight for source in dataset.input_dir or []][:2] or [1.0]
    sources = []
    for number, weight in enumerate(weights):
        path = folder / f"{number}.jsonl"
        path.write_text("".join(json.dumps(record()) + "\n" for _ in range(_ROWS)))
        sources.append(SourceConfig(path=str(path), weight=weight))
    return reading(sources)


def _labels(model: ModelConfig, task: glue.Task) -> list[str]:
    metrics = {choice.name for choice in vars(model.metric or MetricConfig()).values()}
    regresses = asks_for_regression(model) or "PearsonAndSpearman" in metrics
    if not task.labels or (regresses and not task.is_glue):
        return ["0.5", "1.25", "3.0"]
    if model.labels or task.is_glue:
        return list(model.labels or task.labels)
    return [str(number) for number in range(model.num_classes or 2)]
