"""DPO's reference pass may outlast a job."""

import os
import signal
import time
from pathlib import Path

import pytest

from fleetx.engine import evaluation
from tests.chats import PLAIN_PAIRS
from tests.finetuning import write_lines
from tests.helpers import assert_same_bits, saved_steps, tensors, train

RUN = [
    "Data.Train.dataset={name: PreferenceDataset, input_dir: pairs.jsonl}",
    "Model.max_position_embeddings=32",
    "Global.global_batch_size=2",
    "Engine.max_steps=2",
]


@pytest.fixture
def scored(monkeypatch):
    """The places that were scored. While it has an `event`, that comes within the second part."""

    class Scored(list):
        event = None

    def predict(model, samples, positions, phase, predict=evaluation.predict):
        if places.event and positions.start == 8:
            places.event()
            for _ in range(3000):  # a pass that does not end by itself
                time.sleep(0.01)
        places.extend(positions)
        return predict(model, samples, positions, phase)

    places = Scored()
    write_lines("pairs.jsonl", PLAIN_PAIRS)
    monkeypatch.setattr(evaluation, "predict", predict)
    return places


def test_a_signal_stops_it_and_the_next_start_goes_on_from_there(scored):
    scored.event = lambda: os.kill(os.getpid(), signal.SIGTERM)
    outcome = train(*RUN)
    assert (outcome.step, outcome.stop_signal, outcome.checkpoint) == (0, signal.SIGTERM, None)
    (kept,) = Path("out").glob(".initial-pass-*")
    kept.write_text(kept.read_text() + "[12, [[-1.0, -")  # as a kill would leave it
    scored.event = None
    train(*RUN)
    assert scored == list(range(20))
    assert not kept.exists()
    train(*RUN, out="unbroken")
    assert_same_bits(tensors(), tensors("unbroken"))


def test_scores_of_another_model_are_not_taken(scored):
    scored.event = lambda: os.kill(os.getpid(), signal.SIGTERM)
    train(*RUN)
    scored.event = None
    train(*RUN, "Model.initializer_range=0.2")
    assert scored == [*range(8), *range(20)]


def test_the_time_limit_stops_it(any_ranks):
    write_lines("pairs.jsonl", PLAIN_PAIRS * 20)
    outcome = train(*RUN, "Engine.max_time=1s")
    assert (outcome.stop_reason, outcome.stop_signal, saved_steps()) == ("max_time", 0, [])
    assert train(*RUN, "Global.global_batch_size=100").step == 2
