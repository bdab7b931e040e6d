"""A run's tokenizer, with the tokens and the template that the keys add to it."""

from pathlib import Path
from typing import NamedTuple

from fleetx.checkpoint.lookup import stored_tokenizer
from fleetx.checkpoint.manifest import setting_of
from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.config import Config
from fleetx.config.model_section import ADDED_TOKENS
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.growing import listed, with_added_tokens
from fleetx.data.tokenizers.library import BYTES
from fleetx.data.tokenizers.loading import CHINESE, GPT2, load_tokenizer
from fleetx.data.tokenizers.template_source import with_named_template
from fleetx.distributed.control.agreement import agree, agree_on_commit
from fleetx.distributed.control.plane import ControlPlane

_MOST_GPT2_ROWS = 51_200  # its 50,257 tokens, padded for 16 ranks


class RunTokenizer(NamedTuple):
    tokenizer: Tokenizer
    new_tokens: list[str]  # those of `Model.added_tokens` that the run's base did not have
    has_grown: bool  # by those, or by a template's


def run_tokenizer(config: Config, control: ControlPlane, may_resume: bool) -> RunTokenizer:
    model = config.model
    name = model.tokenizer or (GPT2 if model.name == "GPT" else CHINESE[0])
    # A run keeps the tokenizer that it began with, even if its source or its reading has changed.
    own = stored_tokenizer(config, name, control) if may_resume and name.lower() != BYTES else None
    if not (model.tokenizer or own) and name == GPT2 and (model.vocab_size or 0) > _MOST_GPT2_ROWS:
        raise InputError(
            f"Model.vocab_size is {model.vocab_size:,}, so the tokenizer is not the default, "
            "GPT-2's; name it in Model.tokenizer"
        )
    if not own and name.lower() not in (BYTES, *CHINESE):
        agree_on_commit(control, name)
    tokenizer = load_tokenizer(own or name)
    if own:
        tokenizer.name = name
    size, template = tokenizer.vocab_size, model.chat_template
    has_template = template and template == setting_of(own or name, "Model.chat_template")
    has_grown = has_template or (own and model.added_tokens)
    if model.vocab_size and model.vocab_size < size and not has_grown:
        raise InputError(
            f"Model.vocab_size is {model.vocab_size}, too few for the {size} tokens of the "
            f"tokenizer {tokenizer.name}; {'raise it' if model.pretrained else 'leave it unset'}, "
            "or set Model.tokenizer"
        )
    tokenizer, new = _with_tokens(tokenizer, config, own, may_resume)
    size = tokenizer.vocab_size
    # The user may have edited a file. Other sources may have moved on, or be gone.
    if template and (not has_template or Path(template).expanduser().is_file()):
        agree_on_commit(control, template)
        tokenizer = with_named_template(tokenizer, template)
    if added := [tokenizer.spelling(number) for number in range(size, tokenizer.vocab_size)]:
        log.info(f"Model.chat_template adds untrained tokens: {', '.join(added)}")
    if control.size > 1:  # the checksum takes a while
        agree(control, "the tokenizer", {"its checksum": tokenizer.checksum[:12]})
    return RunTokenizer(tokenizer, new, bool(new or added))


def _with_tokens(
    tokenizer: Tokenizer, config: Config, resumed: str | None, trains: bool
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer of a `resumed` checkpoint has grown already."""
    tokens, lora = config.model.added_tokens or [], config.model.lora
    try:
        grown, new = with_added_tokens(tokenizer, tokens)
    except InputError as error:
        raise InputError(f"{ADDED_TOKENS}: {error}") from None
    if new:
        first = tokenizer.vocab_size
        log.info(f"{ADDED_TOKENS} adds {counted(len(new), 'token')} from id {first}: {listed(new)}")
    own = {*new, *((resumed and tokens and setting_of(resumed, ADDED_TOKENS)) or ())}
    if trains and (known := [token for token in tokens if token not in own]):
        log.warning(f"{ADDED_TOKENS}: {tokenizer.name} has {listed(known)} already, and keeps them")
    frozen = {
        "Model.lora.train_embeddings is false": lora and lora.train_embeddings is False,
        "Compress.Quantization.freeze_embedding is true": config.quantization
        and config.quantization.freeze_embedding,
    }
    if trains and own and (cause := next(filter(frozen.get, frozen), None)):
        raise InputError(f"{cause}, so the model could not learn {ADDED_TOKENS}; unset one of them")
    return grown, [token for token in tokens if token in own]
