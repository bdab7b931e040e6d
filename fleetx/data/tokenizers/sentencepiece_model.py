"""Reads a SentencePiece model, and restates it in the steps of the `tokenizers` library."""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from fleetx.common.errors import InputError, first_line
from fleetx.common.text import MAX_JSON, opened

Model = Any  # the file's protobuf message

SPACE = "▁"
_UNIGRAM, _BPE = 1, 2
_NEVER = -1e4  # the score of a piece that no text may spell
_TIKTOKEN_LINES = re.compile(rb"([\w+/=]+ \d+\r?\n){2}")
# The fields that we read, with their numbers, types and defaults. The library's own description
# of them imports only under the very newest protobuf.
_FIELDS = {
    "Piece": {"piece": (1, "string", ""), "score": (2, "float", "0"), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", "false"),
        "byte_fallback": (35, "bool", "false"),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
        "escape_whitespaces": (5, "bool", "true"),
    },
}
_PARTS = {"trainer": (2, "Trainer"), "normalizer": (3, "Normalizer")}
_PARTS |= {"pieces": (1, "Piece"), "denormalizer": (5, "Normalizer")}


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def read_model(path: Path) -> Model:
    from google.protobuf.message import DecodeError

    with opened(path) as (content, _):
        data = content.read(MAX_JSON)
    if _TIKTOKEN_LINES.match(data):
        raise InputError(
            f"{path} is tiktoken's list of tokens, which does not say how to split a text; use the "
            "model's tokenizer.json"
        )
    try:
        model = parsed(data)
        # A file that ends between two pieces would parse, with default settings.
        if not (model.HasField("trainer") and model.HasField("normalizer")):
            raise ValueError("its settings are missing")
        processor_of(model)
        if not all(isinstance(x.piece, str) for x in model.pieces):
            raise ValueError("a piece is not UTF-8")
    except (DecodeError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is no SentencePiece model ({first_line(error)})"
        ) from None
    lacking = {
        "a model_type other than bpe or unigram": model.trainer.model_type not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": model.trainer.treat_whitespace_as_suffix,
        "escape_whitespaces false": not model.normalizer.escape_whitespaces,
        "a denormalization rule": model.denormalizer.precompiled_charsmap,
    }
    if setting := next((name for name, is_set in lacking.items() if is_set), None):
        raise InputError(f"{path} has {setting}, which fleetx does not support")
    return model


def parsed(data: bytes) -> Model:
    return _message_class().FromString(data)


def processor_of(model: Model, may_add_space: bool = True) -> Any:
    from sentencepiece import SentencePieceProcessor

    own = type(model)()
    own.CopyFrom(model)
    own.normalizer.add_dummy_prefix &= may_add_space
    return SentencePieceProcessor(model_proto=own.SerializeToString())


def named_pieces(model: Model) -> dict[str, str]:
    """`eos_token` and the like."""
    processor = processor_of(model)
    ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id()}
    return {f"{kind}_token": model.pieces[id_].piece for kind, id_ in ids.items() if id_ >= 0}


def as_backend(model: Model, spaces_only_the_start: bool) -> tokenizers.Tokenizer:
    """The model's dummy prefix comes at the start of a text, or also after each added token."""
    backend = tokenizers.Tokenizer(_unigram(model) if _is_unigram(model) else _bpe(model))
    rules, steps, splitters = model.normalizer, [], []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(rf"\A |[ {SPACE}]+\z"), ""))
    if rules.add_dummy_prefix and spaces_only_the_start:
        splitters.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    elif rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if symbols := _isolated_symbols(model):
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splitters.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    if splitters:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    backend.decoder = piece_decoder(rules.add_dummy_prefix)
    return backend


def piece_decoder(has_dummy_prefix: bool) -> decoders.Decoder:
    joined = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripped = [decoders.Strip(" ", 1)] if has_dummy_prefix else []
    return decoders.Sequence(joined + stripped)


def add_symbols(backend: tokenizers.Tokenizer, model: Model) -> None:
    """Those that are no added tokens yet. Only the user-defined ones are `normalized`."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    controls = [x for x in _pieces(model, _Kind.UNKNOWN, _Kind.CONTROL) if x not in known]
    backend.add_special_tokens(controls)
    if not _isolated_symbols(model):
        symbols = (x for x in _pieces(model, _Kind.USER_DEFINED) if x not in known)
        backend.add_tokens([AddedToken(x, normalized=True) for x in symbols])


def _isolated_symbols(model: Model) -> list[str]:
    """The user-defined ones, if as added tokens they would get a dummy prefix or lose a space."""
    rules = model.normalizer
    changes_spaces = rules.add_dummy_prefix or rules.remove_extra_whitespaces
    return _pieces(model, _Kind.USER_DEFINED) if changes_spaces else []


def _is_unigram(model: Model) -> bool:
    return model.trainer.model_type == _UNIGRAM


def _pieces(model: Model, *kinds: _Kind) -> list[str]:
    return [x.piece for x in model.pieces if x.type in kinds]


def _unigram(model: Model) -> models.Unigram:
    spelt = (_Kind.NORMAL, _Kind.USER_DEFINED)
    scores = [(x.piece, x.score if x.type in spelt else _NEVER) for x in model.pieces]
    unknown = [x.type for x in model.pieces].index(_Kind.UNKNOWN)
    return models.Unigram(scores, unknown, model.trainer.byte_fallback)


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece merges any two neighbours that make a piece, the best first.

    Among equals it takes the leftmost, so in a run of spaces the first piece keeps growing.
    """
    halves = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in scores and right in scores]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _bpe(model: Model) -> models.BPE:
    return models.BPE(
        {x.piece: id_ for id_, x in enumerate(model.pieces)},
        merges_by_score({x.piece: x.score for x in model.pieces if x.type == _Kind.NORMAL}),
        unk_token=_pieces(model, _Kind.UNKNOWN)[0],
        fuse_unk=True,
        byte_fallback=model.trainer.byte_fallback,
        ignore_merges=bool(_isolated_symbols(model)),  # no merge makes them
    )


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="pieces.proto")
    for title, fields in _FIELDS.items():
        message = file.message_type.add(name=title)
        for name, (number, kind, default) in fields.items():
            field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            field.type, field.default_value = field.Type.Value(f"TYPE_{kind.upper()}"), default
    whole = file.message_type.add(name="Model")
    for name, (number, title) in _PARTS.items():
        label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
        whole.field.add(name=name, number=number, label=label, type="TYPE_MESSAGE", type_name=title)
    return message_factory.GetMessages([file])["Model"]
