"""Rewrites weights in another format. The target appears whole, or not at all."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fleetx.checkpoint.bases import without_update
from fleetx.checkpoint.formats import (
    foreign,
    gguf_file,
    gptc,
    huggingface,
    native,
    paddlenlp,
    pdparams,
    peft,
    towers,
)
from fleetx.checkpoint.pretrained import finite, log_adaptations, open_pretrained, with_vocabulary
from fleetx.checkpoint.publishing import lineage
from fleetx.checkpoint.publishing.card import card_of, write_card
from fleetx.checkpoint.publishing.privacy import remove_private
from fleetx.checkpoint.publishing.sampling import write_sampling
from fleetx.checkpoint.publishing.tracing import lineage_of_base, traced
from fleetx.checkpoint.source import Pretrained, Towers, Without
from fleetx.common.console import log
from fleetx.common.errors import InputError, either
from fleetx.common.files import sync
from fleetx.common.hub import commit_of
from fleetx.common.locks import scratch_folder
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import GPT2, load_tokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.spec import families
from fleetx.spec.tensor import QUANTIZATION_SUFFIXES
from fleetx.spec.transformer import SCORE


class _Format(NamedTuple):
    write: Callable[[Path, Pretrained, Tokenizer | None, str], None]
    # How the written model would behave otherwise than the source, each as a clause.
    differences: Callable[[Pretrained, Tokenizer | None], Iterable[str]] = lambda *_: ()
    dtypes: Collection[str] = ("float32",)
    is_folder: bool = True
    has_tokenizer: bool = True
    chooses_qkv: bool = False
    is_adapter: bool = False
    knows_towers: bool = False  # it holds a multimodal model's other towers, or refers to them
    has_lineage: bool = True
    library: str | None = None  # that loads it, if it is a folder to publish


_FORMATS = {
    "fleetx": _Format(native.write, knows_towers=True),
    "hf": _Format(
        huggingface.write,
        huggingface.model_differences,
        huggingface.DTYPES,
        knows_towers=True,
        library="transformers",
    ),
    "paddlenlp": _Format(
        paddlenlp.write, paddlenlp.differences, chooses_qkv=True, library="paddlenlp"
    ),
    "gguf": _Format(gguf_file.write, gguf_file.differences, gguf_file.DTYPES, is_folder=False),
    "gguf-lora": _Format(
        gguf_file.write_adapter,
        gguf_file.adapter_differences,
        gguf_file.ADAPTER_DTYPES,
        is_folder=False,
        has_tokenizer=False,
        is_adapter=True,
    ),
    "peft": _Format(
        peft.write,
        peft.differences,
        huggingface.DTYPES,
        is_adapter=True,
        knows_towers=True,
        library="peft",
    ),
    "pdparams": _Format(
        pdparams.write, is_folder=False, has_tokenizer=False, chooses_qkv=True, has_lineage=False
    ),
    "gptc": _Format(gptc.write, is_folder=False, has_tokenizer=False, has_lineage=False),
}
_GPT2_ROWS = range(50257, 51201)  # its tokens, with any usual padding


def convert(
    source: str,
    target: Path,
    to: str,
    qkv: str | None,
    heads: int | None,
    tokenizer_name: str | None,
    vocab_size: int | None,
    dtype: str,
    allow_differences: bool = False,
    base: bool = False,
    towers_of: str | None = None,
) -> None:
    form = _format(to, dtype)
    if qkv not in (None, "fused", "unfused"):
        raise InputError(f"qkv is {qkv!r}; use fused or unfused")
    if base and form.is_adapter:
        raise InputError(f"the format {to} holds an adapter, so it cannot take --base")
    if towers_of not in (None, "none") and not form.knows_towers:
        raise InputError(f"the format {to} holds no other towers, so it cannot take --towers")
    require_free(target, to)

    stored = finite(open_pretrained(source, ControlPlane(), heads))
    if base:
        stored = replace(without_update(stored), lineage=lineage_of_base(stored))
    save(stored, target, to, dtype, tokenizer_name, allow_differences, towers_of, qkv, vocab_size)


def save(
    stored: Pretrained,
    target: Path,
    to: str = "hf",
    dtype: str = "float32",
    given_tokenizer: Tokenizer | str | None = None,
    allow_differences: bool = False,
    towers_of: str | None = None,
    qkv: str | None = None,
    vocab_size: int | None = None,
) -> None:
    """Also for a model that is computed from others as it is read. `made` then says how."""
    form, stored = _format(to, dtype), _with_towers(stored, to, towers_of)
    rows = stored.spec.vocab_size
    size = vocab_size or rows
    tokenizer = _tokenizer(stored, given_tokenizer) if form.has_tokenizer else None
    if tokenizer and tokenizer.vocab_size > size:
        raise InputError(
            f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, but the model "
            f"would have {size:,}"
        )
    fused = _fuses_qkv(stored, to, qkv)
    log_adaptations(stored, fused, min(size, rows), size, dtype)
    if tokenizer and stored.classes and to != "fleetx":
        tokenizer = _for_batches(tokenizer)
    model = replace(with_vocabulary(stored, size), fused=fused)
    _require_same_behaviour([*_differences(model, tokenizer, to)], allow_differences)
    model = _storable(traced(model) if form.has_lineage else model, to)

    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent, ".converting-") as scratch:
        written = scratch / target.resolve().name  # a model is called after its file
        form.write(written, model, tokenizer, dtype)
        if form.library:
            _make_public(written, model, tokenizer, form.library)
        for path in [*written.glob("*"), written]:
            sync(path)
        require_free(target, to)  # it may have been taken meanwhile
        written.rename(target)


def require_savable(model: Pretrained, tokenizer: Tokenizer | None) -> None:
    """Before long work, refuses the differences that `save` would refuse."""
    _require_same_behaviour([*_differences(model, tokenizer, "hf")], False)


def _make_public(
    folder: Path, model: Pretrained, tokenizer: Tokenizer | None, library: str
) -> None:
    assert model.lineage
    remove_private(folder)
    if library != "paddlenlp":  # it has other names for the keys
        write_sampling(folder, model, tokenizer)
    (folder / lineage.FILE_NAME).write_text(model.lineage.as_json(), "utf-8")
    write_card(folder, card_of(folder.name, model, tokenizer, library))


def _format(to: str, dtype: str) -> _Format:
    if not (form := _FORMATS.get(to)):
        raise InputError(f"the format {to!r} is unknown; use {either(_FORMATS)}")
    if dtype not in form.dtypes:
        raise InputError(f"the format {to} has no dtype {dtype}; use {either(form.dtypes)}")
    return form


def _with_towers(model: Pretrained, to: str, named: str | None) -> Pretrained:
    if named == "none" or not _FORMATS[to].knows_towers:
        return replace(model, towers=None)
    if named:
        model = replace(model, towers=Towers(location=named, revision=commit_of(named)))
    if not model.towers or (to != "hf" and not named):
        return model
    try:
        model = towers.checked(model)
    except InputError as error:
        raise InputError(
            f"the other towers of {model.weights.location} cannot be added: {error}. Name the "
            "model that has them with --towers, or pass --towers none for the text tower alone"
        ) from None
    if to != "hf":
        return model
    original = towers.Original.of(model)
    added = dict.fromkeys(original.titles.values())
    log.info(f"copied from {original.location}: {', '.join(added)}")
    return replace(model, left_out=tuple(x for x in model.left_out if x not in added))


def _fuses_qkv(model: Pretrained, to: str, qkv: str | None) -> bool | None:
    if to == "fleetx":  # it serves both kinds of model
        return None
    if _FORMATS[to].chooses_qkv:
        return qkv == "fused" if qkv else model.fused is not False
    family = model.spec.family
    usual = "fused" if foreign.fuses_qkv(family.naming) else "unfused"
    if qkv not in (None, usual):
        raise InputError(f"the format {to} has only {usual} QKV for {family.title}")
    return usual == "fused"


def require_free(target: Path, to: str = "hf") -> None:
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if target.exists() and not (is_empty_folder and _FORMATS[to].is_folder):
        raise InputError(f"{target} exists; remove it, or name another target")


def _differences(model: Pretrained, tokenizer: Tokenizer | None, to: str) -> Iterator[str]:
    if to == "fleetx":
        return
    if model.quantization:
        yield f"the format {to} has no quantization scales, so nothing would be rounded"
    if model.classes and to == "gptc":
        yield "the format gptc has no classifier's head, so it would hold a language model"
    elif model.classes and model.lead_in:
        yield (
            f"the format {to} has no Model.lead_in, so you would have to put a space before each "
            "text, and before that the end-of-text token, unless the tokenizer adds BOS"
        )
    yield from _FORMATS[to].differences(model, tokenizer)


def _require_same_behaviour(differences: list[str], allows_differences: bool) -> None:
    """Names them all at once, so that the flag overrules nothing that the user has not read."""
    if differences and not allows_differences:
        raise InputError(
            f"the converted model would behave otherwise: {'; '.join(differences)}. "
            "Pass --allow-differences to write it all the same"
        )
    for difference in differences:
        log.warning(f"as --allow-differences permits: {difference}")


def _storable(model: Pretrained, to: str) -> Pretrained:
    scales = () if to == "fleetx" else QUANTIZATION_SUFFIXES
    head = (SCORE,) if to == "gptc" else ()
    return replace(model, weights=Without(model.weights, *scales, *head))


def _for_batches(tokenizer: Tokenizer) -> Tokenizer:
    """transformers classifies a batch only with a pad token, and by the last token that is none."""
    ends_each_text = tokenizer.end_of_text in tokenizer.suffix[-1:]
    return tokenizer if ends_each_text else tokenizer.with_padding()


def _tokenizer(model: Pretrained, given: Tokenizer | str | None) -> Tokenizer | None:
    if isinstance(given, Tokenizer):
        return given
    if name := given or model.tokenizer:
        return load_tokenizer(name)
    if model.spec.family is families.GPT2 and model.spec.vocab_size in _GPT2_ROWS:
        try:
            tokenizer = load_tokenizer(GPT2)
        except InputError as error:
            log.warning(f"GPT-2's tokenizer would fit, but cannot be loaded: {error}")
        else:
            log.info("the source has no tokenizer, and its size is GPT-2's, so that one is written")
            return tokenizer
    log.info("the source has no tokenizer, so none is written; --tokenizer names one")
    return None
