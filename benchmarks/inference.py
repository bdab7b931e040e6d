"""Greedy decoding, and LAMBADA. Loading is not timed."""

import atexit
import shutil
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.training import SIZES
from benchmarks.turns import end_turn
from fleetx.data.evaluation_sets import Passage, lambada_passages
from fleetx.data.tokenizers.loading import GPT2, load_tokenizer

_PUBLISHED = {"124M": GPT2, "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
NEW_TOKENS = 64
EXAMPLES = 500
_EXAMPLES_PER_BATCH = 16  # as in gpt_eval_lambada
_SUBJECTS = ["ship", "train", "doctor", "teacher", "army", "king", "letter", "storm"]


def weights_of(size: str) -> str:
    """The published ones, or else a folder with random ones and GPT-2's tokenizer."""
    if size in _PUBLISHED:
        return _PUBLISHED[size]
    import torch

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    torch.manual_seed(0)
    model, tokenizer = SIZES[size].torch_model().model, load_tokenizer(GPT2)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.end_of_text
    model.save_pretrained(folder)
    for name, content in tokenizer.files().items():
        Path(folder, name).write_bytes(content)
    return folder


def _prompts(batch: int) -> list[str]:
    """Of one length, so that the peer needs no padding."""
    return [
        f"It was late at night when the {subject} arrived, and" for subject in _SUBJECTS[:batch]
    ]


def decode_fleetx(pretrained: str, batch: int) -> None:
    import fleetx
    from fleetx.config.resolve import for_inference
    from fleetx.distributed.startup import start
    from fleetx.inference.engine import InferenceEngine

    keys = [
        "decode_strategy=greedy_search",
        "weight_type=float32",
        "cached_tokens=0",  # the prompts repeat
        f"min_dec_len={NEW_TOKENS}",
        f"max_dec_len={NEW_TOKENS}",
    ]
    overrides = [f"Model.pretrained={pretrained}", *(f"Generation.{key}" for key in keys)]
    config = for_inference(fleetx.load_config("gpt_generate", overrides))
    engine = InferenceEngine(config, start(config))
    while True:
        tokens = [completion.token_ids for completion in engine.generate(_prompts(batch))]
        end_turn(batch * NEW_TOKENS, tokens)


def decode_transformers(pretrained: str, batch: int) -> None:
    import torch

    model, tokenizer = _their_model(pretrained), load_tokenizer(pretrained)
    while True:
        ids = torch.tensor([ids.tolist() for ids in tokenizer.encode(_prompts(batch))])
        tokens = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
        )
        end_turn(batch * NEW_TOKENS, tokens[:, ids.shape[1] :].tolist())


def lambada_fleetx(path: str) -> None:
    import fleetx
    from fleetx.config.resolve import for_inference
    from fleetx.distributed.startup import start
    from fleetx.evaluation.text import TextScorer

    own = _first_examples(path)
    config = for_inference(
        fleetx.load_config("gpt_eval_lambada", [f"Offline_Eval.eval_path={own}"])
    )
    module = TextScorer(config, start(config))
    module.engine.score(lambada_examples(path)[:_EXAMPLES_PER_BATCH])
    end_turn(0)
    while True:
        end_turn(EXAMPLES, module.run()["correct"])


def lambada_transformers(path: str) -> None:
    """Batches of like length, with logits only from the batch's first target on."""
    import torch

    model, tokenizer, own = _their_model(GPT2), load_tokenizer(GPT2), _first_examples(path)

    def count_correct(batch: list[Passage]) -> int:
        rows = [torch.tensor(passage.tokens, dtype=torch.long) for passage in batch]
        inputs = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True)
        first = min(len(tokens) - 1 - targets for tokens, targets in batch)
        logits = model(inputs, use_cache=False, logits_to_keep=inputs.shape[1] - first).logits
        return sum(
            scores[: len(row) - 1 - first][-targets:].log_softmax(1).argmax(1).equal(row[-targets:])
            for scores, row, (_, targets) in zip(logits, rows, batch, strict=True)
        )

    count_correct(lambada_examples(path)[:_EXAMPLES_PER_BATCH])
    end_turn(0)
    while True:
        passages = sorted(lambada_passages(own, tokenizer, 1024), key=lambda p: -len(p.tokens))
        starts = range(0, EXAMPLES, _EXAMPLES_PER_BATCH)
        end_turn(EXAMPLES, sum(count_correct(passages[i:][:_EXAMPLES_PER_BATCH]) for i in starts))


def lambada_examples(path: str) -> list[Passage]:
    return lambada_passages(Path(path), load_tokenizer(GPT2), 1024)[:EXAMPLES]


def _first_examples(path: str) -> Path:
    with Path(path).open() as lines:
        (own := Path("examples.jsonl")).write_text("".join(islice(lines, EXAMPLES)))
    return own


def _their_model(pretrained: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32).eval()
