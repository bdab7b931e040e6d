"""A fleetx model for lm-evaluation-harness, under the name `fleetx`.

`python -m fleetx.harness` takes the arguments of `lm_eval`.
"""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from fleetx.common import hub
from fleetx.common.console import log, printable
from fleetx.common.errors import BAD_INPUT, InputError, either
from fleetx.common.hashing import key_of
from fleetx.common.machine import hush_paddle_import
from fleetx.config import load_config
from fleetx.config.fields import as_list
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.resolve import for_inference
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
from fleetx.evaluation.text import score_all  # noqa: E402
from fleetx.inference.batching import Batcher  # noqa: E402
from fleetx.inference.completions import as_chat  # noqa: E402
from fleetx.inference.engine import InferenceEngine  # noqa: E402
from fleetx.inference.search import Sampling  # noqa: E402
from fleetx.inference.transcript import Transcript, skipped_tokens  # noqa: E402

_STORED_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty")
_SAMPLING_KEYS = ("temperature", *_STORED_KEYS, "presence_penalty", "frequency_penalty")
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Arguments of `--model hf` that cannot change a result here. fleetx runs no model's own code.
_WITHOUT_EFFECT = ("trust_remote_code", "use_fast_tokenizer", "logits_cache", "attn_implementation")
_DTYPES = ("auto", "float32", "float", "float16", "half", "bfloat16")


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
        revision: str | None = None,
        tokenizer: str | None = None,
        dtype: str = "auto",
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        """The arguments are those of `--model hf`. They replace the keys of `config`."""
        super().__init__()
        if unknown := [name for name, x in others.items() if x and name not in _WITHOUT_EFFECT]:
            raise InputError(f"--model_args: fleetx does not take {either(unknown)}")
        if enable_thinking and not think_end_token:
            raise InputError(
                "--model_args: enable_thinking needs think_end_token, such as </think>"
            )
        keys = {
            "Model.pretrained": pretrained,
            "Model.revision": None if revision == "main" else revision,  # a folder has none
            "Model.tokenizer": tokenizer,
            "Generation.weight_type": _weight_type(str(dtype).removeprefix("torch.")),
            "Global.device": _select_device(device),
        }
        hub.refresh()
        overrides = [f"{key}={json.dumps(str(value))}" for key, value in keys.items() if value]
        self._config = for_inference(load_config(config, overrides))
        self._size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size or 8
        self._is_chatting = False
        self._layout = start(self._config)
        self._engine = engine = InferenceEngine(self._config, self._layout)
        if max_length and not 1 < max_length <= engine.positions:
            raise InputError(
                f"max_length is {max_length}; the model has {engine.positions} positions"
            )
        self.max_length = max_length or engine.model.spec.max_position_embeddings
        self._start, self._prefix_token = engine.tokenizer.prefix, prefix_token_id
        if add_bos_token is not None:  # it decides on the tokens that go before each text
            has_bos = "bos_token" in engine.tokenizer.named_tokens()
            self._start = (engine.tokenizer.start_of_text,) if add_bos_token and has_bos else ()
        self._think_end = str(think_end_token or "")
        if self._think_end.isdecimal():  # a token's id
            self._think_end = engine.tokenizer.decode([int(self._think_end)])
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_arguments = (chat_template_args or {}) | thinking

    @property
    def eot_token_id(self) -> int:
        return self._engine.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        given = self._prefix_token
        return self._engine.tokenizer.start_of_text if given is None else given

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        encoder = self._engine.template if self._is_chatting else self._engine.tokenizer
        ids = encoder.encode([string])[0].tolist()
        if add_special_tokens is None:  # a text that spells out BOS gets no second one
            add_special_tokens = ids[:1] != [self.prefix_token_id]
        return [*self._start, *ids] if add_special_tokens else ids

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
            for window in utils.get_rolling_token_windows(tokens, first, self.max_length, 1):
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
            text = search.results()[0].text
            if self._think_end:  # the stops count only after the reasoning
                text = text.rpartition(self._think_end)[2].lstrip()
                for stop in _stops(request.args[1]):
                    text = text.partition(stop)[0]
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
        record = {"messages": chat_history, "chat_template_kwargs": self._template_arguments}
        chat, self._is_chatting = as_chat(record, "a task's chat"), True
        text = self._engine.template.render_whole(chat, add_generation_prompt)
        last = chat.messages[-1]["content"].strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _cached(self, kind: str, arguments: list[Any], results: list[Any]) -> list[Any]:
        for given, result in zip(arguments, results, strict=True):
            if given is not None:
                self.cache_hook.add_partial(kind, given, result)
        return results

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        length = self.max_length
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
        tokens, positions = self.tok_encode(context) or [self.prefix_token_id], self.max_length
        # A long context loses its beginning. If the answer may fill all positions, it gets half.
        prompt = tokens[-(positions - wanted if wanted < positions else positions // 2) :]
        limit, key = min(wanted, positions - len(prompt)), key_of(self._config.global_.seed, number)
        template, tokenizer = self._engine.template, self._engine.tokenizer
        ends = template.end_tokens.values() if self._is_chatting else tokenizer.end_ids
        stops = [] if self._think_end else _stops(given)
        hidden = skipped_tokens(tokenizer, [*_stops(given), self._think_end])
        transcript = Transcript(tokenizer, [*ends], stops, hidden=hidden)
        # As transformers does, take what the task leaves open from generation_config.json.
        stored = {x: tokenizer.generation.get(x) for x in _STORED_KEYS}
        defaults = {"top_k": 50} | {key: x for key, x in stored.items() if x is not None}
        config = _sampling(defaults | given)
        return Sampling(np.array(prompt, np.int32), limit, transcript, config, key)


def _weight_type(dtype: str) -> str | None:
    if dtype not in _DTYPES:
        raise InputError(f"--model_args: dtype is {dtype}; use {either(_DTYPES)}")
    if dtype in ("float16", "half"):
        log.info(f"dtype is {dtype}: fleetx computes in float32, which holds such weights exactly")
    return {"auto": None, "bfloat16": dtype}.get(dtype, "float32")


def _select_device(device: str | None) -> str | None:
    """Returns `Global.device`. The harness passes cuda:0 if the user names none."""
    if device in (None, "cuda:0"):
        return None
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise InputError(f"--device is {device}; use cpu, cuda or cuda:N")
    if match[1]:
        os.environ["FLAGS_selected_gpus"] = match[1]  # noqa: SIM112  (as Paddle's launcher does)
    return "cpu" if device == "cpu" else "gpu"


def _stops(given: dict[str, Any]) -> list[str]:
    return [stop for stop in as_list(given.get("until") or []) if stop]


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
    try:
        cli_evaluate()
    except InputError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT)
