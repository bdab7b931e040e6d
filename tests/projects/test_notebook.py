"""Real kernels run the tutorial's notebook, and what else people do in one."""

import json
import re
from base64 import b64decode
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.chats import CHATS, PAIRS, prepare_chats
from tests.helpers import ROOT, SMALL, assert_same_bits, column, environment, saved_steps, tensors

TUTORIAL = ROOT / "projects/notebook/bookings.ipynb"


def executed(cells, **variables):
    """The outputs of each cell of code, and all that the kernel sent to change one in place."""
    cells = [nbformat.v4.new_code_cell(x) if isinstance(x, str) else x for x in cells]
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=600)
    frames, process = [], client.process_message

    def watched(message, *place):
        if message["msg_type"].endswith("display_data"):
            frames.append(message["content"]["data"])
        return process(message, *place)

    client.process_message = watched
    done = client.execute(env=environment(OMP_WAIT_POLICY="passive", **variables))
    return [cell.outputs for cell in done.cells if cell.cell_type == "code"], frames


def text_of(outputs):
    return "\n".join(x.text if "text" in x else x.data["text/plain"] for x in outputs)


def pictures(outputs):
    return [b64decode(x.data["image/png"]) for x in outputs if "image/png" in x.get("data", ())]


def tutorial_with_results():
    cells = nbformat.read(TUTORIAL, 4).cells
    assert not any(cell.get("outputs") for cell in cells)
    outputs, _ = executed([*cells, "print(json.dumps([booking, before, after]))"])
    return outputs, json.loads(text_of(outputs[-1]))


def test_the_tutorial_runs_on_a_tiny_model():
    prepare_chats(max_position_embeddings=512)
    Path("HuggingFaceTB").mkdir()
    Path("hf").rename("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder goes before the hub
    outputs, (booking, *_) = tutorial_with_results()
    assert [*booking] == ["day", "people", "outdoors"]
    assert pictures(outputs[1]) == [Path("output/bookings/curves.png").read_bytes()]
    shown = text_of(outputs[1])
    assert re.findall(r"\[\w+] step \d+/40", shown) == ["[train] step 40/40", "[eval] step 40/40"]
    log = Path("output/bookings/train.log").read_text()
    assert shown.count("train data") == log.count("train data") == 1
    assert log.count("[train] step") == 40
    assert "\\u001b" not in json.dumps(outputs)


@pytest.mark.slow
def test_the_tutorial_teaches_smollm2_the_bookings():
    _, (booking, before, after) = tutorial_with_results()
    assert booking == {"day": "Sunday", "people": 5, "outdoors": True}
    assert before <= 6 and after >= 11


START = f"""
import gc, os, signal, threading, time, fleetx
from fleetx.engine.reporting import curves

gc.disable()  # so that only fleetx can have freed a model
CHATS, PAIRS, draw = {CHATS}, {PAIRS}, curves.draw_curves
curves.draw_curves = lambda run: None
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGURG

def models():
    return sum(type(x).__name__ == "Transformer" for x in gc.get_objects())

def train(out, *callbacks, recipe="sft", rows=CHATS, bfloat16=False):
    engine = dict(num_train_epochs=2, logging_freq=1, save_load=dict(output_dir=out))
    engine["mix_precision"] = dict(enable=bfloat16)
    config = dict(_base_=recipe, Model=dict(pretrained="hf"), Engine=engine)
    handlers = list(map(signal.getsignal, SIGNALS))
    try:
        return fleetx.train(config, callbacks, data=rows)
    finally:
        assert list(map(signal.getsignal, SIGNALS)) == handlers

def at_step(step, action):
    return lambda event: event.kind == "train" and event.step == step and action()

def interrupt():
    os.kill(os.getpid(), signal.SIGINT)  # as the stop button does
    time.sleep(0.2)

def give_up():
    raise KeyboardInterrupt

train("fresh")
assert models() == 0
"""
OTHER_WORK = f"""
model = fleetx.load_model("fresh", temperature=0, max_dec_len=4)
answer = model.chat(CHATS[0]["messages"][:1]).text
train("pairs", recipe="dpo", rows=PAIRS, bfloat16=True)
fleetx.train("{SMALL}", data=[dict(text="on the wall " * 20)])
assert model.chat(CHATS[0]["messages"][:1]).text == answer and models() == 1
del model
"""
SLOW_STEPS = """
curves.draw_curves, curves._FIRST_SECONDS_IN_A_NOTEBOOK = draw, 1
train("slow", at_step(2, lambda: time.sleep(1.1)), at_step(3, lambda: time.sleep(0.3)))
"""


def failing(source):
    return nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"]})


@pytest.mark.reliability
def test_a_kernel_trains_again_as_a_fresh_one_does():
    prepare_chats()
    cells = [
        START,
        OTHER_WORK,
        failing("train('again', rows=[*CHATS, dict(messages=3)])"),
        failing("train('again', at_step(1, lambda: 1 / 0))"),
        "assert models() == 0  # though IPython keeps the traceback",
        failing("train('again', at_step(2, give_up))"),
        "outcome = train('again', at_step(3, interrupt)); outcome.stop_reason, outcome.step",
        "train('again').step, models(), [x for x in threading.enumerate() if 'control' in x.name]",
        SLOW_STEPS,
    ]
    outputs, frames = executed(cells, FLEETX_BFLOAT16="emulate")
    errors = [x.ename for cell in outputs for x in cell if x.output_type == "error"]
    assert errors == ["InputError", "ZeroDivisionError", "KeyboardInterrupt"]
    assert "step_00000002" in text_of(outputs[6]).partition("resuming from")[2].splitlines()[0]
    assert [text_of(outputs[n][-1:]) for n in (6, 7)] == ["('signal', 3)", "(6, 0, [])"]
    assert column("loss", "again") == column("loss", "fresh") and saved_steps("again")[-1] == 6
    assert_same_bits(tensors("again"), tensors("fresh"))

    assert any(re.search(r"step \d/6 .* left", x["text/plain"]) for x in frames)
    assert " left" not in text_of(outputs[-1])
    assert len({x["image/png"] for x in frames if "image/png" in x}) > 1
    assert pictures(outputs[-1]) == [Path("slow/curves.png").read_bytes()]
