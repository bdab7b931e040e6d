"""The largest supported sizes, under `ulimit -n 1024`. benchmarks/sizes.py has their times."""

import json
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.sizes import measure
from fleetx.distributed.control.rendezvous import FAN_OUT
from fleetx.engine.reporting import records as records_module
from fleetx.engine.reporting.records import MetricsFile, Thinned
from tests.helpers import column, records


def test_ten_thousand_token_shards_train():
    measure("token_shards", 10_000, 100)
    assert column("step") == list(range(1, 21))
    assert "(10000 files)" in Path("out/train.log").read_text()


def test_1024_ranks_meet_agree_and_decide():
    assert measure("control_plane")["open files"] < 2 * FAN_OUT


@pytest.mark.slow
def test_the_manifest_of_175b_on_1024_ranks_is_small_and_leads_each_rank_to_its_files():
    figures = measure("manifest")
    assert figures["manifest MiB"] < 8
    assert figures["values"] == 3 * 174_604_259_328  # the weights and two moments


@pytest.mark.slow
def test_a_million_reports_resume_with_each_step_once():
    measure("long_log")
    assert column("step") == list(range(1, 1_000_003))
    assert len(records(split="eval")) == 2000


def line(split, step):
    return json.dumps({"split": split, "step": step, "loss": 1.0}) + "\n"


def test_a_resume_reads_a_bounded_part_of_a_long_log():
    metrics, process = MetricsFile(Path("metrics.jsonl")), psutil.Process()
    metrics.path.write_text("".join(line("train", step) for step in range(1, 400_001)))
    before = process.io_counters().read_chars
    metrics.rewind(300_000, False)
    assert metrics.latest()["train"]["step"] == 300_000
    assert process.io_counters().read_chars - before < metrics.path.stat().st_size / 8


@given(
    st.lists(st.sampled_from(["step", "step", "eval", "test", "junk", "empty"]), max_size=30),
    st.sampled_from(["", '{"split": "tr', line("train", 99)[:-1], "\0\0\0"]),
    st.integers(-1, 20),
    st.booleans(),
)
def test_rewinding_keeps_what_a_filter_would(events, torn, step, scores_again):
    lines, now = [], 0
    for event in events:
        now += event == "step"
        junk = {"junk": '{"split": "train", "step": "x"}\n', "empty": "\n"}
        lines.append(junk.get(event) or line(event.replace("step", "train"), now))
    metrics = MetricsFile(Path("metrics.jsonl"))
    metrics.path.write_text("".join(lines))
    expected = [
        x for x in metrics if x["step"] <= step - (scores_again and x["split"] != "train")
    ] + [added := {"split": "train", "step": 1000, "loss": 0}]
    metrics.path.write_text("".join(lines) + torn)
    assert metrics.rewind(step, scores_again) == metrics.path.stat().st_size
    metrics.append(added)
    assert list(metrics) == expected


@given(st.integers(1, 300))
def test_thinning_keeps_both_ends_and_even_spaces(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records_module, "MOST_POINTS", 10)
        thinned = Thinned()
        for number in range(count):
            thinned.add(number)
    kept = list(thinned)
    assert (kept[0], kept[-1]) == (0, count - 1)
    assert min(count, 5) <= len(kept) <= 11
    assert len({b - a for a, b in pairwise(kept[:-1])}) <= 1


def test_an_outline_keeps_rare_validations(monkeypatch):
    monkeypatch.setattr(records_module, "MOST_POINTS", 10)
    metrics = MetricsFile(Path("metrics.jsonl"))
    lines = (line("train", n) + line("eval", n) * (n % 300 == 0) for n in range(1, 1001))
    outline = metrics.outline(metrics.path.write_text("".join(lines)))
    assert [x["step"] for x in outline if x["split"] == "eval"] == [300, 600, 900]
    assert [x["step"] for x in outline if x["split"] == "train"] == [*range(1, 1000, 128), 1000]
