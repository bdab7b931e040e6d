"""The keys of `Data`, and which input and which part of it each split gets."""

import re
from collections import Counter
from fractions import Fraction
from glob import has_magic
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    field_serializer,
    model_validator,
)

from fleetx.common.urls import path_of
from fleetx.config.fields import (
    BelowOne,
    Count,
    Listed,
    Location,
    Natural,
    NonNegative,
    Positive,
    Section,
    key,
    value_at,
)

Split = Literal["train", "eval", "test"]
SPLITS: tuple[Split, ...] = ("train", "eval", "test")
PARTS = {"train": 0, "eval": 1, "test": 2}  # their places in `dataset.split`
OwnFiles = Literal[
    "GPTDataset", "InstructionDataset", "PreferenceDataset", "PromptDataset", "TableDataset"
]
RowKind = Literal["text", "chats", "preferences", "prompts", "labelled"]
DATASETS: dict[RowKind, OwnFiles] = {
    "text": "GPTDataset",
    "chats": "InstructionDataset",
    "preferences": "PreferenceDataset",
    "prompts": "PromptDataset",
    "labelled": "TableDataset",
}
WITH_PROMPTS: tuple[RowKind, ...] = ("chats", "preferences", "prompts")
GlueName = Literal["CoLA", "SST2", "MRPC", "QQP", "STSB", "MNLI", "QNLI", "RTE", "WNLI"]
DEFAULT_LENGTH = "the model's positions, at most 2048 with RoPE"


class SplitName(NamedTuple):
    """A folder's split that the user chose, such as `train_sft`."""

    name: str


class SourceConfig(Section):
    path: Location = Field(description="A file, a folder, a pattern, a URL or a hub data set.")
    weight: Positive = key(1.0, "This source's share of the samples.")
    name: str | None = key(None, "Names its validation scores. If unset, the end of the path.")

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


def _names_of(sources: list[SourceConfig]) -> list[str]:
    """Of each path, the shortest end that no other source has."""
    words = [_words_of(source.path) for source in sources]
    lengths = range(1, max(map(len, words)) + 1)
    ends = Counter(end for own in words for end in {"/".join(own[-n:]) for n in lengths})
    ends.update(source.name for source in sources if source.name)
    names = []
    for number, (source, own) in enumerate(zip(sources, words, strict=True), 1):
        free = (end for n in lengths if ends[end := "/".join(own[-n:])] == 1)
        names.append(source.name or next(free, f"{own[-1]}_{number}"))
    return names


def _words_of(path: str) -> list[str]:
    """Its folders and its file, without patterns and the file's endings."""
    parts = (x for x in path.rpartition("://")[2].split("/") if x.strip(".~"))
    *folders, last = [x for x in parts if not has_magic(x)] or ["data"]
    return [*folders, re.sub(r"(?<=.)(\.[a-zA-Z]\w{0,6}){1,2}$", "", last)]


def _distinct_names(sources: list[SourceConfig]) -> list[SourceConfig]:
    for name, count in Counter(source.name for source in sources if source.name).items():
        if count > 1:
            raise ValueError(f"should have only one source with the name {name!r}")
    return sources


def _split_at_commas(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


def _kind_of_split(given: Any) -> str:
    return "name" if isinstance(given, str) and given[:1].isalpha() else "weights"


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be an encoding that Python knows, such as cp1251") from None
    return name


def one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("tab", "\\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("should be one character other than a quote, or tab")
    return delimiter


Sources = Annotated[Listed[SourceConfig], Field(min_length=1), AfterValidator(_distinct_names)]
SplitWeights = Annotated[
    list[NonNegative], BeforeValidator(_split_at_commas), Field(min_length=3, max_length=3)
]
SplitChoice = Annotated[
    Annotated[SplitWeights, Tag("weights")] | Annotated[str, Tag("name")],
    Discriminator(_kind_of_split),
]


class DatasetConfig(Section):
    name: Literal[OwnFiles, GlueName] = key(
        "GPTDataset", "The kind of rows, or a GLUE task. If unset, the objective's."
    )
    input_dir: Sources | None = key(
        None,
        "A path, URL, hub data set or list of `{path, weight}`. If unset, the built-in corpus.",
    )
    split: SplitChoice | None = key(
        None,
        "Weights of the training, validation and test parts, or a split's name, such as "
        "`train_sft` or GLUE's `dev`.",
    )
    hold_out: BelowOne = key(
        0.0, "Finetuning without validation data validates on this share of the rows, up to 1,000."
    )
    max_seq_len: Count | None = key(None, f"Tokens per sample. If unset, {DEFAULT_LENGTH}.")
    max_examples: Count | None = key(
        None, "Finetuning takes only this many rows, or so many of each source of a blend."
    )
    shuffle: bool = key(True, "Shuffles the samples in each epoch.")
    mask_documents: bool = key(False, "Pretraining restarts attention and positions per document.")
    include: Listed[str] = key(
        [], "Adds a folder's other files, such as `*.py`. `!notes.md` excludes one."
    )
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = key(
        None, "The files' encoding, such as `cp1251`. If unset, detected."
    )
    delimiter: Annotated[str, AfterValidator(one_character)] | None = key(
        None, "The character between cells, or `tab`. If unset, detected."
    )
    text_field: str = key("text", "The text's column.")
    text_pair_field: str | None = key(None, "The column of a classifier's second text.")
    label_field: str = key("label", "The label's column.")
    prompt_field: str = key("prompt", "The prompt's column.")
    response_field: str = key("response", "The response's column.")
    pack: bool = key(True, "SFT fills each sample with several examples.")
    allow_truncation: bool = key(False, "Trains even if `max_seq_len` cuts off most targets.")
    dtype: Literal["uint16", "int32"] | None = key(
        None, "The type of a raw `.bin` file. If unset, detected."
    )

    @property
    def paths(self) -> list[Path]:
        return [path_of(source.path) for source in self.input_dir or []]

    @property
    def split_weights(self) -> list[float] | None:
        return self.split if isinstance(self.split, list) else None

    @property
    def shares(self) -> list[Fraction]:
        """Exact, so that equal ratios give equal parts."""
        weights = [Fraction(str(weight)) for weight in self.split_weights or []]
        return [weight / sum(weights) for weight in weights]

    @property
    def rows(self) -> RowKind:
        return next((kind for kind, name in DATASETS.items() if name == self.name), "labelled")

    @property
    def is_packed(self) -> bool:
        """Whether a micro-batch holds its examples end to end, padded to suit the layout."""
        return self.rows != "text"

    @property
    def is_blend(self) -> bool:
        """Finetuning sets that have no weights are joined instead."""
        sources = self.input_dir or []
        has_weights = any("weight" in source.model_fields_set for source in sources)
        return len(sources) > 1 and (has_weights or not self.is_packed)

    @property
    def source_names(self) -> list[str]:
        """There are none for a single source, unless the user has named it."""
        sources = self.input_dir or []
        return _names_of(sources) if len(sources) > 1 or any(x.name for x in sources) else []

    @field_serializer("input_dir", mode="wrap")
    def _stored_sources(self, sources: Any, dump: SerializerFunctionWrapHandler) -> Any:
        stored = dump(sources)
        if not (self.is_packed and _has_unit_weights(stored)):
            return stored
        if self.is_blend:  # all ones would be read as in `with_joined_lists`
            return [source | {"weight": 1 / len(stored)} for source in stored]
        return _without_weights(stored)


def with_joined_lists(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's keys. Earlier releases gave each file that they joined a weight of 1."""
    for split in SPLITS:
        dataset = value_at(stored, f"Data.{split.title()}.dataset")
        is_packed = value_at(dataset, "name") not in (None, DATASETS["text"])
        if is_packed and _has_unit_weights(dataset.get("input_dir")):
            dataset["input_dir"] = _without_weights(dataset["input_dir"])
    return stored


def _has_unit_weights(stored: Any) -> bool:
    is_list = isinstance(stored, list) and len(stored) > 1
    return is_list and all(value_at(source, "weight") == 1 for source in stored)


def _without_weights(stored: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: x for name, x in source.items() if name != "weight"} for source in stored]


class SamplerConfig(Section):
    batch_size: Count | None = key(
        None, "Samples per `Eval` or `Test` batch over all ranks. If unset, the global batch."
    )
    drop_last: bool = key(False, "Training in epoch mode skips each epoch's short last batch.")


class LoaderConfig(Section):
    num_workers: Natural = key(1, "Threads that read batches ahead.")


class SplitConfig(Section):
    dataset: DatasetConfig = DatasetConfig()
    sampler: SamplerConfig = SamplerConfig()
    loader: LoaderConfig = LoaderConfig()


class DataConfig(Section):
    train: SplitConfig = Field(default=SplitConfig(), alias="Train")
    eval: SplitConfig | None = Field(default=None, alias="Eval")
    test: SplitConfig | None = Field(default=None, alias="Test")

    def section(self, split: Split) -> SplitConfig:
        """The settings of one split. One that is left out has Train's data set."""
        return getattr(self, split) or SplitConfig(dataset=self.train.dataset)

    def has_part(self, split: Split) -> bool:
        """A section that is left out still gets the part that Train's split sets aside for it."""
        if split == "train":
            return True
        weights = self.section(split).dataset.split_weights
        return weights[PARTS[split]] > 0 if weights else getattr(self, split) is not None

    def files_of(self, split: Split) -> Split | SplitName:
        """Whose files a split takes from a folder whose names divide it, as in val.bin."""
        chosen = self.section(split).dataset.split
        if isinstance(chosen, str):
            return SplitName(chosen)
        return "train" if chosen else split

    def part(self, split: Split, count: int) -> slice:
        """Those of `count` rows that `dataset.split` gives to a split; all, without weights."""
        if not (shares := self.section(split).dataset.shares):
            return slice(0, count)
        ends = [0, *(round(count * share) for share in accumulate(shares))]
        return slice(ends[PARTS[split]], ends[PARTS[split] + 1])
