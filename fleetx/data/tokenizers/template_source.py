"""`Model.chat_template`: gives a tokenizer the template of a file, or of another model."""

import re
from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.common.text import MAX_JSON, read_text
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.chinese import ChineseTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer

_LOOKS_SPECIAL = re.compile(r"<[|\uff5c]?[\w/\u2581-]+[|\uff5c]>|<\|\w+>|<(?:start|end)_of_\w+>")
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[\S+)")


def with_named_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """With the template of a Jinja file, a folder or a hub name, and the tokens that it needs."""
    try:
        if isinstance(tokenizer, ChineseTokenizer):
            raise InputError(f"the tokenizer {tokenizer.name} cannot store a template")
        if (path := Path(name).expanduser()).is_file() and path.suffix != ".json":
            source = read_text(path, MAX_JSON, "a chat template")
            if not source.strip():
                raise InputError(f"{name} is empty")
            template, tokens = source, _special_tokens_in(source, tokenizer)
        else:
            other = load_tokenizer(str(path.parent) if path.is_file() else name)
            if not (template := other.chat_template):
                raise InputError(f"{name} has no chat template")
            tokens = [token for token in other.special_tokens() if token in str(template)]
        return ChatTemplate(tokenizer.with_template(template, tokens)).carried()
    except InputError as error:
        raise InputError(f"Model.chat_template: {error}") from None


def _special_tokens_in(source: str, tokenizer: Tokenizer) -> list[str]:
    """Those that look special. If none of them ends an answer, also the tag that does."""
    from fleetx.data.tokenizers.sandbox import compiled  # Jinja is slow to import

    compiled(source)
    tokens = _LOOKS_SPECIAL.findall(source)
    template = ChatTemplate(tokenizer.with_template(source, tokens))
    if template.with_end(template.closing, has_calls=False)[1] is not None:
        return tokens
    tag = _TAG.match(template.closing.strip() or template.after_an_answer)
    return [*tokens, tag[1]] if tag else tokens
