"""A fleetx model for lm-evaluation-harness, under the name `fleetx`.

`python -m fleetx.harness` takes the arguments of `lm_eval`.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from fleetx.common.errors import InputError, either
from fleetx.common.hashing import key_of
from fleetx.common.machine import hush_paddle_import
from fleetx.config import load_config
from fleetx.config.fields import as_list
from fleetx.config.resolve import for_inference
from fleetx.config.schema import GenerationConfig
from fleetx.data.evaluation_sets import Passage

try:
    import lm_eval.models  # noqa: F401  (it would skip its own models once ours is registered)
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}; run pip install ".[lm-eval]" in the checkout') from None

hush_paddle_import()

import paddle  # noqa: E402

from fleetx.distributed.startup import start  # noqa: E402
from fleetx.inference.batching import Batcher  # noqa: E402
from fleetx.inference.completions import as_chat  # noqa: E402
from fleetx.inference.engine import InferenceEngine  # noqa: E402
from fleetx.inference.sampling import Sampling  # noqa: E402
from fleetx.inference.transcript import Transcript  # noqa: E402
from fleetx.modules.evaluation import score_all  # noqa: E402

__all__ = ["FleetxLM"]

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


@register_model("fleetx")
class FleetxLM(TemplateLM):
    def __init__(
        self,
        pretrained: str | None = None,
        config: str = "gpt_eval",
        batch_size: int | str = 8,
        max_batch_size: int | None = None,
        device: str | None = None,
        max_length: int | None = None,
    ) -> None:
        """`pretrained` replaces the weights of `config`. `Global.device` there picks the device.

        `max_length` limits every context, and is the window of a rolling log-likelihood.
        """
        super().__init__()
        overrides = [f"Model.pretrained={json.dumps(str(pretrained))}"] if pretrained else []
        self._config = for_inference(load_config(config, overrides))
        self._size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size or 8
        self._is_chatting = False
        self._layout = start(self._config)
        self._engine = engine = InferenceEngine(self._config, self._layout)
        if max_length and not 1 < max_length <= engine.positions:
            raise InputError(
                f"max_length is {max_length}; the model has {engine.positions} positions"
            )
        self._positions, self._window = max_length or engine.positions, max_length or engine.window

    @property
    def eot_token_id(self) -> int:
        return self._engine.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self._engine.tokenizer.start_of_text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokenizer = self._engine.tokenizer
        (ids,) = (self._engine.template if self._is_chatting else tokenizer).encode([string])
        if add_special_tokens is None:  # a text that spells out BOS gets no second one
            add_special_tokens = not self._is_chatting and ids[:1].tolist() != [
                self.prefix_token_id
            ]
        return (tokenizer.with_prefix(ids) if add_special_tokens else ids).tolist()

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """A context of spaces has no tokens, and a continuation may merge into its context."""
        context_ids, target = super()._encode_pair(context, continuation)
        return context_ids or [self.prefix_token_id], target or self.tok_encode(continuation, False)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        scores = self._score([(context, target) for _, context, target in requests])
        return self._cached("loglikelihood", [request[0] for request in requests], scores)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows, totals = [], [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            tokens, first = self.tok_encode(request.args[0]), self.prefix_token_id
            for window in utils.get_rolling_token_windows(tokens, first, self._window, 1):
                owners.append(number)
                windows.append(utils.make_disjoint_window(window))
        for number, (score, _is_likeliest) in zip(owners, self._score(windows), strict=True):
            totals[number] += score
        return self._cached("loglikelihood_rolling", [x.args for x in requests], totals)

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        searches = [self._search(number, *request.args) for number, request in enumerate(requests)]
        batcher, texts = Batcher(self._engine.decoder, self._size, searches), []
        for search, request in zip(searches, requests, strict=True):
            while search.live:
                batcher.step()
            text = search.transcript.text(search.results()[0].tokens)
            texts += self._cached("generate_until", [request.args], [text])
        return texts

    @property
    def tokenizer_name(self) -> str:
        """With chat templates, the harness names its cache of requests by it."""
        return self._engine.template.carried().checksum[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InputError("--apply_chat_template takes no name; set Model.chat_template instead")
        return str(self._engine.template.source) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without the generation prompt, the last message is left open for the model to go on."""
        chat, self._is_chatting = as_chat(chat_history, "a task's chat"), True
        text = self._engine.template.render_whole(chat, add_generation_prompt)
        last = chat.messages[-1]["content"].strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _cached(self, kind: str, arguments: list[Any], results: list[Any]) -> list[Any]:
        for given, result in zip(arguments, results, strict=True):
            if given is not None:
                self.cache_hook.add_partial(kind, given, result)
        return results

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        length = self._positions
        if (longest := max((len(target) for _, target in pairs), default=0)) > length:
            raise InputError(
                f"a target has {longest} tokens, beyond the model's {length} positions"
            )
        passages = [
            Passage(np.array(a + b, np.int32)[-length - 1 :], len(b)) for a, b in pairs if b
        ]
        scores = iter(score_all(self._engine, passages, self._layout, self._size, log_every=-1))
        return [next(scores) if target else (0.0, True) for _, target in pairs]

    def _search(self, number: int, context: str, given: dict[str, Any]) -> Sampling:
        given = {key: value for key, value in given.items() if value is not None}
        wanted = int(next((given[key] for key in _LENGTH_KEYS if key in given), 256))
        tokens, positions = self.tok_encode(context) or [self.prefix_token_id], self._positions
        # A long context loses its beginning, but keeps at least half of the positions.
        prompt = tokens[-max(positions - wanted, positions // 2) :]
        limit, key = min(wanted, positions - len(prompt)), key_of(self._config.global_.seed, number)
        stops = [stop for stop in as_list(given.get("until") or []) if stop]
        template, tokenizer = self._engine.template, self._engine.tokenizer
        ends = [*template.end_tokens.values()] if self._is_chatting else tokenizer.end_ids
        transcript = _PlainTranscript(tokenizer, [], ends, stops)
        return Sampling(prompt, limit, transcript, _sampling(given), key)


class _PlainTranscript(Transcript):
    """As the harness decodes for transformers: by itself, and without special tokens."""

    def uncut(self, tokens: list[int]) -> str:
        return self.tokenizer.decode_plain(tokens)


def _sampling(given: dict[str, Any]) -> GenerationConfig:
    known = ("until", "do_sample", *_SAMPLING_KEYS, *_LENGTH_KEYS)
    for key, value in given.items():
        if key not in known and (key, value) != ("num_beams", 1):
            raise InputError(
                f"the generation argument {key}={value} is not supported; use {either(known)}"
            )
    settings = {key: given[key] for key in _SAMPLING_KEYS if key in given}
    settings |= {"top_k": 0} if settings.get("top_k") == -1 else {}  # vLLM's word for all
    samples = given.get("do_sample", float(given.get("temperature", 0)) > 0)
    settings["decode_strategy"] = "sampling" if samples else "greedy_search"
    try:
        return GenerationConfig.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"the generation argument {fault['loc'][0]}: {fault['msg']}") from None


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate
    from pytablewriter import MarkdownTableWriter

    # Beside chardet 7, pip can install only a release that has an older name for the headers.
    if not hasattr(MarkdownTableWriter, "headers"):
        MarkdownTableWriter.headers = MarkdownTableWriter.header_list

    paddle.disable_signal_handler()  # it would report each worker that the harness ends
    cli_evaluate()
