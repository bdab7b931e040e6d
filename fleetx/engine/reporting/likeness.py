"""Whether two runs' figures measure the same thing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fleetx.checkpoint.manifest import Manifest

_OBJECTIVE = ("Model.module", "Data.Train.dataset.name", "Model.dpo.", "Model.loss.")
_TOKENIZER_FILES = ("tokenizer.json", ".model")
_TRAINING_DATA = "training data, "  # starts these keys of a run's identity
_TEXT = ("content", "split", "weights")  # of samples' identity; the rest is how they are read
_READING = ("max_seq_len", "shuffle", "mask_documents")  # the same for the keys of a dataset


@dataclass(frozen=True)
class Basis:
    """What the figures of a run's split were measured with, and on."""

    objective: dict[str, Any]
    tokenizer: object
    counts_tokens: bool  # its loss is a mean over tokens, unlike a classifier's
    dataset: dict[str, Any]  # the keys that choose the text
    text: dict[str, Any]  # the fingerprints of the tokens, if a checkpoint has them
    part: object  # what decides which samples were scored; None if all were

    @classmethod
    def of(cls, split: str, settings: dict[str, Any], manifest: Manifest | None) -> "Basis":
        state, files = (manifest.state, manifest.files) if manifest else ({}, {})
        samples = {
            "train": _under(_TRAINING_DATA, state.get("identity", {})),
            "eval": (state.get("best") or {}).get("data", {}),
        }.get(split, {})
        dataset = _under(f"Data.{split.title()}.dataset.", settings)
        dataset = dataset or _under("Data.Train.dataset.", settings)
        objective = {key: x for key, x in settings.items() if key.startswith(_OBJECTIVE)}
        if dataset.get("name") == "PreferenceDataset":
            objective["reference"] = settings.get("Model.pretrained")
        stored = [entry for name, entry in files.items() if name.endswith(_TOKENIZER_FILES)]
        return cls(
            objective,
            stored or [settings.get("Model.tokenizer"), settings.get("Model.vocab_size")],
            not settings.get("Model.num_classes"),
            {key: value for key, value in dataset.items() if key not in _READING},
            {key: samples.get(key) for key in _TEXT} if "content" in samples else {},
            _part(split, settings, dataset, samples.get("scored")),
        )


def why_unlike(split: str, figure: str, bases: Sequence[Basis]) -> str | None:
    """What keeps these runs' values of a figure from being compared, if anything."""

    def differs(field: str) -> bool:
        return any(getattr(x, field) != getattr(bases[0], field) for x in bases)

    has_texts = all(x.text for x in bases)
    other_tokens = differs("tokenizer") and (differs("text") or not has_texts)
    cuts_tokens = other_tokens and any(x.counts_tokens for x in bases)
    if figure == "tokens_per_s":
        return "the tokenizers differ" if other_tokens else None
    if differs("objective"):
        return "the objectives differ"
    if cuts_tokens and figure != "bits_per_byte":
        return "the tokenizers differ"
    if has_texts and not other_tokens and differs("text"):
        return "the data differs"
    if differs("part") or (other_tokens and any(x.part for x in bases)):
        return f"the runs may have scored different parts of the data; set Engine.{split}_iters=-1"
    is_split = cuts_tokens and any(x.dataset.get("split") for x in bases)  # perhaps by tokens
    if is_split or (differs("dataset") and (other_tokens or not has_texts)):
        return "nothing shows that the runs scored the same text"
    return None


def _part(
    split: str, settings: dict[str, Any], dataset: dict[str, Any], scored: int | None
) -> object:
    batches = settings.get(f"Engine.{split}_iters", -1)
    size = settings.get(f"Data.{split.title()}.sampler.batch_size")
    limit = batches * (size or settings.get("Global.global_batch_size") or 1)
    if limit < 0 or (scored and scored < limit):
        return None
    length = dataset.get("max_seq_len") or settings.get("Model.max_position_embeddings")
    return limit, length, settings.get("Global.seed") if dataset.get("shuffle") else None


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}
