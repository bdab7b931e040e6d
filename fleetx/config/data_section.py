"""The keys of `Data`, and which input and which part of it each split gets."""

from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from fleetx.config.fields import (
    NO_EFFECT,
    BelowOne,
    Count,
    Natural,
    NonNegative,
    Positive,
    Section,
    as_list,
    key,
)

Split = Literal["train", "eval", "test"]
SPLITS: tuple[Split, ...] = ("train", "eval", "test")
PARTS = {"train": 0, "eval": 1, "test": 2}  # their places in `dataset.split`
OwnFiles = Literal["GPTDataset", "InstructionDataset", "PreferenceDataset", "TableDataset"]
RowKind = Literal["text", "chats", "preferences", "labelled"]
DATASETS: dict[RowKind, OwnFiles] = {
    "text": "GPTDataset",
    "chats": "InstructionDataset",
    "preferences": "PreferenceDataset",
    "labelled": "TableDataset",
}
GlueName = Literal["CoLA", "SST2", "MRPC", "QQP", "STSB", "MNLI", "QNLI", "RTE", "WNLI"]


class SplitName(NamedTuple):
    """A folder's split that the user chose, such as `train_sft`."""

    name: str


class SourceConfig(Section):
    path: str = Field(description="A file, a folder or a pattern.")
    weight: Positive = key(1.0, "This source's share of the samples.")

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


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


Sources = Annotated[list[SourceConfig], BeforeValidator(as_list), Field(min_length=1)]
SplitWeights = Annotated[
    list[NonNegative], BeforeValidator(_split_at_commas), Field(min_length=3, max_length=3)
]
SplitChoice = Annotated[
    Annotated[SplitWeights, Tag("weights")] | Annotated[str, Tag("name")],
    Discriminator(_kind_of_split),
]


class DatasetConfig(Section):
    name: Literal[OwnFiles, GlueName] = key(
        "GPTDataset", "The kind of rows, or a GLUE task. If unset, what `Model.objective` reads."
    )
    input_dir: Sources | None = key(
        None,
        "A file, a folder, a pattern, or a list of `{path, weight}`. If unset, the built-in "
        "corpus.",
    )
    root: str | None = key(None, "Another name for `input_dir`. For GLUE, the task's folder.")
    split: SplitChoice | None = key(
        None,
        "Weights of the train, validation and test parts, or the name of a folder's split, such "
        "as `train_sft`. For GLUE it is a file's name, by default `train`, `dev` or `test`.",
    )
    hold_out: BelowOne = key(
        0.0,
        "Finetuning without a `split` or `Eval` validates on the folder's validation files, or "
        "else on this share of the rows, at most 1,000.",
    )
    max_seq_len: Count | None = key(
        None, "Tokens per sample. If unset, the model's positions; of rotary ones at most 2,048."
    )
    max_length: Count | None = key(None, "Another name for `max_seq_len`.")
    max_examples: Count | None = key(None, "Finetuning: take only the first so many.")
    shuffle: bool = key(True, "Take each epoch's samples in a new random order.")
    mask_documents: bool = key(
        False, "Pretraining: attention and positions start anew with each document."
    )
    include: Annotated[list[str], BeforeValidator(as_list)] = key(
        [], "Patterns for further files of a folder, such as `*.py`. `!notes.md` leaves one out."
    )
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = key(
        None, "Of text files, such as `cp1251`. If unset, each file's is guessed."
    )
    delimiter: Annotated[str, AfterValidator(one_character)] | None = key(
        None, "Between a table's cells: a character, or `tab`. If unset, the header tells it."
    )
    text_field: str = key("text", "The field or column that holds the text.")
    text_pair_field: str | None = key(None, "Tables: the column of a second text.")
    label_field: str = key("label", "Tables: the column of the label.")
    prompt_field: str = key("prompt", "Instructions and preferences: the field of the prompt.")
    response_field: str = key("response", "Instructions: the field of the response.")
    pack: bool = key(True, "Instructions: a sample is as many examples as fit, or one.")
    allow_truncation: bool = key(
        False, "Instructions and preferences: go on even if `max_seq_len` loses most targets."
    )
    dtype: Literal["uint16", "int32"] | None = key(
        None, "The type of a `.bin` file without a header. If unset, the content decides."
    )

    @property
    def paths(self) -> list[Path]:
        return [Path(source.path).expanduser() for source in self.input_dir or []]

    @property
    def split_weights(self) -> list[float] | None:
        return self.split if isinstance(self.split, list) else None

    @property
    def rows(self) -> RowKind:
        return next((kind for kind, name in DATASETS.items() if name == self.name), "labelled")

    @property
    def is_packed(self) -> bool:
        """Whether a micro-batch holds its examples end to end, padded to suit the layout."""
        return self.rows != "text"


class SamplerConfig(Section):
    name: Literal["GPTBatchSampler", "DistributedBatchSampler"] = key("GPTBatchSampler", NO_EFFECT)
    batch_size: Count | None = key(
        None,
        "In `Train`, another name for `local_batch_size`. Elsewhere the samples per batch over the "
        "whole job. If unset, the global batch, run in micro-batches.",
    )
    shuffle: bool = key(
        True, "For a finetuning set in `Train`, the same as `dataset.shuffle`. Else no effect."
    )
    drop_last: bool = key(
        False, "In epoch mode, skip each epoch's short last batch. Evaluation never skips one."
    )


class LoaderConfig(Section):
    num_workers: Natural = key(1, "Threads that read batches ahead; 0 reads them when needed.")
    return_list: bool = key(False, NO_EFFECT)
    collate_fn: Literal["gpt_collate_fn", "gpt_inference_collate_fn"] | None = key(None, NO_EFFECT)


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
        weights = [Fraction(str(x)) for x in self.section(split).dataset.split_weights or []]
        if not weights:
            return slice(0, count)
        ends = [0, *(round(count * total / sum(weights)) for total in accumulate(weights))]
        return slice(ends[PARTS[split]], ends[PARTS[split] + 1])
