import numpy as np
import pytest
import torch

import fleetx
from tests.finetuning import INSTRUCT, LESSONS, NO_DROPOUT, evaluate, prepare, write_lines
from tests.helpers import column, train
from tests.peers import END

ONE_BATCH = [*INSTRUCT, NO_DROPOUT, "Global.global_batch_size=64", "Global.micro_batch_size=2"]


def their_loss(model, examples):
    """An example is a list of token lists, of which every second is a response."""
    losses = []
    for parts in examples:
        tokens = torch.tensor([token for part in parts for token in part])
        counts = torch.tensor([n % 2 == 1 for n, part in enumerate(parts) for _ in part])
        logits = model(tokens[None, :-1]).logits[0]
        losses.append(
            torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[counts[1:]]
        )
    return torch.cat(losses).mean()


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("packs", [True, False])
def test_packed_or_not_it_is_the_loss_of_the_single_responses(packs, logged):
    model = prepare().requires_grad_()
    train(*ONE_BATCH, f"Data.Train.dataset.pack={packs}")
    assert ("30 examples in 8 sequences" in logged.text) == packs
    examples = [[[*x["prompt"].encode()] or [END], [*x["response"].encode(), END]] for x in LESSONS]
    (loss := their_loss(model, examples)).backward()
    assert column("loss") == [pytest.approx(loss.item(), rel=1e-5)]
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert column("grad_norm") == [pytest.approx(norm.item(), rel=1e-5)]


def test_chats_count_each_of_the_assistants_turns(logged):
    model = prepare()
    turns = [("user", "a"), ("Assistant", "b"), ("assistant", "c"), ("user", "unanswered")]
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    long = [{"prompt": "p" * 30, "response": "rrrrr"}, {"prompt": "p" * 40, "response": "r"}]
    write_lines("lessons.jsonl", [chat, *long])
    parts = [b"user: a\nassistant:", [*b" b", END], b"assistant:", b" c"]
    expected = their_loss(model, [parts, [b"p" * 30, b"rrr"]]).item()
    results = evaluate(*INSTRUCT, "Model.module=GPTFinetuneModule")
    assert results == pytest.approx(
        {"loss": expected, "ppl": np.exp(expected), "examples": 2}, 1e-4
    )
    assert "cuts 2 short, and leaves out 1" in logged.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "answer": "b"}, 'lessons.jsonl:1: no field "response" among prompt'),
        ({"messages": "hi"}, "is a list of objects"),
        ({"messages": [{"role": "bot", "content": ""}]}, "the role 'bot' is none of"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "nothing to learn"),
        ({"prompt": "a" * 99, "response": "b"}, "raise dataset.max_seq_len to 100"),
    ],
)
def test_bad_examples_are_named(record, message):
    prepare()
    write_lines("lessons.jsonl", [record])
    with pytest.raises(fleetx.InputError, match=message):
        train(*INSTRUCT)
