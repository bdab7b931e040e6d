"""lm-evaluation-harness's `local-completions` through the server, against `--model fleetx`."""

import json
from pathlib import Path

import pytest

from tests import tokenizer_kinds
from tests.helpers import TEXT
from tests.inference.test_server_failures import served

lm_eval = pytest.importorskip("lm_eval", reason='needs pip install ".[lm-eval]"')

LINES = [line for line in TEXT.splitlines() if line][:5]
POSITIONS = 64


def task(name, kind, rows, metric, **keys):
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": f"{name}.jsonl"}, "cache_dir": "datasets"}
    source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    fields = {"doc_to_text": "text", "doc_to_target": "target", "target_delimiter": ""}
    listed = {"task": name, "output_type": kind, "metric_list": [{"metric": metric}]}
    return listed | source | fields | keys


def results(model, arguments, tasks, batch_size):
    """Each task's metrics, and what the model returned for each request."""
    from lm_eval.tasks import TaskManager

    found = lm_eval.simple_evaluate(
        model,
        arguments,
        json.loads(json.dumps(tasks)),
        batch_size=batch_size,
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    samples = found["samples"].items()
    returned = {name: [x[0] for row in own for x in row["resps"]] for name, own in samples}
    return found["results"], returned


@pytest.mark.parametrize(
    ("make", "batch_size", "more"),
    [
        (tokenizer_kinds.byte_level, 32, {}),
        pytest.param(
            tokenizer_kinds.sentencepiece_like,
            1,
            {"add_bos_token": True, "num_concurrent": 3},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_server_gives_the_scores_of_the_plug_in(make, batch_size, more, monkeypatch):
    import fleetx.harness

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    peer = tokenizer_kinds.model_with(backend := make(), max_position_embeddings=POSITIONS)
    spelt = (backend.decode([token], False) for token in range(backend.get_vocab_size()))
    odd = [n for n, x in enumerate(spelt) if not (x and x.isascii())]
    peer.lm_head.weight.data[odd] = 0
    peer.save_pretrained("hf")
    model = fleetx.load_model("hf")
    starts = [line[:size] for line in LINES for size in (8, 20)]
    own = [x.text for x in model.generate(starts, temperature=0, max_dec_len=8)]
    pairs = [{"text": x, "target": y[:n]} for x, y in zip(starts, own, strict=True) for n in (1, 3)]
    choices = [
        {"text": x, "choices": [" the cat", " sat", " o'clock"], "target": 1} for x in starts
    ]
    texts = [{"text": "", "target": text} for text in (LINES[0], " ".join(LINES * 2))]
    stopped = {"until": ["\n\n", own[0][3:5]], "max_gen_toks": 8, "do_sample": False}
    stripped = {
        "name": "none",
        "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
    }
    generating = {"generation_kwargs": stopped, "filter_list": [stripped]}
    answers = [{"text": x, "target": y.strip()} for x, y in zip(starts, own, strict=True)]
    tasks = [
        task("cloze", "loglikelihood", [x for x in pairs if x["target"].strip()], "acc"),
        task("choice", "multiple_choice", choices, "acc", doc_to_choice="choices"),
        task("rolling", "loglikelihood_rolling", texts, "bits_per_byte"),
        task("answers", "generate_until", answers, "exact_match", **generating),
    ]
    # The harness keeps two of an API's positions for itself.
    direct = {"pretrained": "./hf", "max_length": POSITIONS - 2}
    metrics, returned = results("fleetx", direct, tasks, 4)
    with served(model) as client:
        address = {"base_url": f"{client.base_url}completions", "max_retries": 1}
        arguments = {"model": "./hf", "max_length": POSITIONS} | address | more
        their_metrics, theirs = results("local-completions", arguments, tasks, batch_size)

    assert {is_greedy for _, is_greedy in returned["cloze"]} == {True, False}
    assert 0 < metrics["answers"]["exact_match,none"] < 1
    # As --model hf does, the plug-in drops the space with which SentencePiece starts a text.
    lead = " " if make is tokenizer_kinds.sentencepiece_like else ""
    for served_text, text in zip(theirs["answers"], returned["answers"], strict=True):
        assert served_text in (text, lead + text)
    assert theirs["rolling"] == pytest.approx(returned["rolling"], rel=1e-5)
    for name in ("cloze", "choice"):
        assert theirs[name] == [(pytest.approx(x, abs=1e-4), y) for x, y in returned[name]]
    for name, values in metrics.items():
        numbers = {key: x for key, x in values.items() if isinstance(x, float)}
        assert numbers and {x: their_metrics[name][x] for x in numbers} == pytest.approx(
            numbers, 1e-5
        )
