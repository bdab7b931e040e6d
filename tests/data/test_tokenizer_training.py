import math
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from fleetx.cli import main
from fleetx.data.pretraining.documents import builtin_documents
from fleetx.data.tokenizers.loading import load_tokenizer
from tests.data_files import write_records
from tests.helpers import records, train

TRAIN = ["tokenizer", "in", "--vocab-size", "600", "--output", "own"]


@pytest.fixture
def texts():
    texts = [text[:1000] for text in builtin_documents()[:200]]
    write_records("in/a.jsonl.zst", [{"text": text} for text in texts])
    return texts


def test_transformers_loads_it_and_finds_the_same_bytes_per_token(texts, capsys):
    texts[1::20] = [f"Zqxj{'zqxj' * 50}"] * 10  # the held-out ones
    write_records("in/a.jsonl.zst", [{"text": text} for text in texts])
    assert main(TRAIN) == 0
    theirs, ours = AutoTokenizer.from_pretrained("own"), load_tokenizer("own")
    text = "def café(世界):\n\t return  🙂<|endoftext|>"
    assert theirs.encode(text) == ours.encode([text])[0].tolist()
    assert (theirs.decode(theirs.encode(text)), len(theirs)) == (text, 600)
    assert theirs.eos_token_id == ours.end_of_text
    assert not any("zqxj" in token for token in theirs.get_vocab())
    shown = re.search(r"([\d.]+) bytes per token on 2,040 held-out", capsys.readouterr().out)
    assert float(shown[1]) == round(204 / len(theirs.encode(texts[1])), 2)


def test_it_replaces_no_tokenizer_and_names_bad_input(texts, capsys):
    assert main([*TRAIN[:3], "256", *TRAIN[4:]]) == 2
    Path("in/b.jsonl").write_text('{"body": "a"}')
    assert main(TRAIN) == 2
    Path("in/b.jsonl").unlink()
    assert (main(TRAIN), main(TRAIN)) == (0, 2)
    errors = capsys.readouterr().err
    for message in ("take 257", 'b.jsonl:1: no field "text"', "own/tokenizer.json exists"):
        assert message in errors


def test_no_merge_is_spent_on_the_end_token():
    Path("in").write_text("The cat sat.\n<|endoftext|>\n" * 3)
    assert main(TRAIN) == 0
    merged = {token for token in load_tokenizer("own").vocabulary() if len(token) > 1}
    assert merged == {"at", "Th", "cat", "sat", "Ġcat", "Ġsat", "The", "<|endoftext|>"}


def test_bits_per_byte_is_the_summed_loss_over_the_texts_bytes(texts, any_ranks):
    main(TRAIN)
    tokenizer, text = load_tokenizer("own"), "return the value of é世界 " * 9
    Path("held.txt").write_text(text, "utf-8")
    ids = tokenizer.encode([text])[0].tolist()  # and end-of-text, so as many targets
    dataset = f"Data.Eval.dataset={{input_dir: held.txt, max_seq_len: {len(ids)}}}"
    train("Model={tokenizer: own, max_position_embeddings: 256}", dataset, "Engine.max_steps=1")
    (scores,) = records(split="eval")
    size = len(text.encode()) - len(tokenizer.decode(ids[:1]))
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * len(ids) / math.log(2) / size)
