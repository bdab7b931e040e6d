"""A fleetx model for lm-evaluation-harness, under the name `fleetx`.

`python -m fleetx.harness` takes the arguments of `lm_eval`.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.common.machine import hush_paddle_import
from fleetx.config import load_config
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
from fleetx.inference.completions import continuation  # noqa: E402
from fleetx.inference.engine import InferenceEngine  # noqa: E402
from fleetx.inference.sampling import Sampling  # noqa: E402
from fleetx.inference.search import decode  # noqa: E402
from fleetx.modules.evaluation import score_all  # noqa: E402

__all__ = ["FleetxLM"]

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")


@register_model("fleetx")
class FleetxLM(TemplateLM):
    def __init__(
        self,
        pretrained: str | None = None,
        config: str = "gpt_eval",
        batch_size: int | str = 8,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        """`pretrained` replaces the weights of `config`. `Global.device` there picks the device."""
        super().__init__()
        overrides = [f"Model.pretrained={json.dumps(str(pretrained))}"] if pretrained else []
        self._config = for_inference(load_config(config, overrides))
        self._size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size or 8
        self._layout = start(self._config)
        self._engine = InferenceEngine(self._config, self._layout)

    @property
    def eot_token_id(self) -> int:
        return self._engine.tokenizer.end_of_text

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._engine.tokenizer.encode([string])[0].tolist()

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, target) for _, context, target in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows, totals = [], [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            tokens, length = self.tok_encode(request.args[0]), self._engine.positions
            for window in utils.get_rolling_token_windows(tokens, self.eot_token_id, length, 1):
                owners.append(number)
                windows.append(utils.make_disjoint_window(window))
        for number, (score, _is_likeliest) in zip(owners, self._score(windows), strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        texts = []
        for first in range(0, len(requests), self._size):
            batch = enumerate(requests[first : first + self._size], first)
            texts += self._generate([self._search(n, *request.args) for n, request in batch])
        return texts

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        length = self._engine.positions
        if (longest := max((len(target) for _, target in pairs), default=0)) > length:
            raise InputError(
                f"a target has {longest} tokens, beyond the model's {length} positions"
            )
        passages = [
            Passage(np.array(a + b, np.int32)[-length - 1 :], len(b)) for a, b in pairs if b
        ]
        scores = iter(score_all(self._engine, passages, self._layout, self._size, log_every=-1))
        return [next(scores) if target else (0.0, True) for _, target in pairs]

    def _search(
        self, number: int, context: str, given: dict[str, Any]
    ) -> tuple[Sampling, list[str]]:
        samples = given.get("do_sample", given.get("temperature", 0) > 0)
        settings = {key: given[key] for key in _SAMPLING_KEYS if key in given}
        settings["decode_strategy"] = "sampling" if samples else "greedy_search"
        config = type(self._config.generation).model_validate(settings)
        wanted = given.get("max_gen_toks", given.get("max_new_tokens", 256))
        tokens, positions = self.tok_encode(context) or [self.eot_token_id], self._engine.positions
        # A long context loses its beginning, but keeps at least half of the positions.
        prompt = tokens[-max(positions - wanted, positions // 2) :]
        limit, key = min(wanted, positions - len(prompt)), key_of(self._config.global_.seed, number)
        until = given.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        return Sampling(prompt, limit, self.eot_token_id, config, key), stops

    def _generate(self, batch: list[tuple[Sampling, list[str]]]) -> list[str]:
        texts = [""] * len(batch)

        def cut_at_stops() -> None:
            for number, (search, stops) in enumerate(batch):
                for hypothesis in search.results():
                    text = continuation(self._engine.tokenizer, search.prompt, hypothesis.tokens)
                    ends = [text.index(stop) for stop in stops if stop in text]
                    texts[number] = text[: min(ends, default=None)]
                    if ends:
                        search.live = []

        decode(self._engine, [search for search, _ in batch], cut_at_stops)
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    paddle.disable_signal_handler()  # it would report each worker that the harness ends
    cli_evaluate()
