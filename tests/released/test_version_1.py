"""Files as the first release wrote them. They must open in every later one."""

import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from safetensors.numpy import load_file

import fleetx
from fleetx.data.pretraining.token_files import open_token_file
from tests.data_files import write_files, write_records
from tests.helpers import assert_same_bits, column, ids_of, saved_steps, tensors

FILES = Path(__file__).with_name("v1")


def test_token_files_open():
    tokens = open_token_file(FILES / "tokens_ids.npy")
    assert ids_of(tokens) == [*b"one fish two fish", 256, *b"red fish blue fish", 256]
    assert (tokens.lengths.tolist(), tokens.tokenizer) == ([18, 19], "bytes")


def test_a_checkpoint_opens_whole():
    stored = {}
    for path in FILES.glob("checkpoint/*.safetensors"):
        stored |= load_file(path)
    assert len(stored) == 3 * 16
    assert_same_bits(tensors(FILES / "checkpoint"), stored)


def test_a_checkpoint_resumes_as_its_own_run_went_on():
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    fleetx.train(fleetx.load_config("run.yaml", ["Engine.save_load.ckpt_dir=checkpoint"]))
    assert column("step") == [3, 4]
    assert column("loss") == pytest.approx([5.095814, 4.682219], abs=1e-5)


def test_an_output_folder_that_two_ranks_wrote_is_still_the_runs_own():
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    Path("output_folder").rename("out")
    Figure().savefig("out/curves.png")  # a real one is too large to keep here
    settings = Path("out/config.yaml").read_text()
    fleetx.train(fleetx.load_config("run.yaml", ["Engine.save_load.keep_last=1"]))
    assert column("step") == [1, 2, 3, 4]
    assert column("loss")[2:] == pytest.approx([5.095814, 4.682219], abs=1e-5)
    assert saved_steps() == [4]
    assert Path("out/config.1.yaml").read_text() == settings


@pytest.mark.parametrize(
    ("run", "override", "losses"),
    [
        ("lora", "Model.lora.rank=2", [0.696190, 0.693407]),
        (
            "quantized",
            "Compress.Quantization={enable: true, activation_preprocess_type: PACT}",
            [0.697257, 0.695475],
        ),
    ],
)
def test_a_finetuned_classifier_resumes_as_its_own_run_went_on(run, override, losses):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    fleetx.convert(run, "merged", "fleetx")
    assert tensors("merged")["score.weight"].shape == (4, 2)
    fleetx.train(
        fleetx.load_config("finetune.yaml", [override, f"Engine.save_load.ckpt_dir={run}"])
    )
    assert column("loss") == pytest.approx(losses, abs=1e-5)


def test_instructions_that_now_read_differently_go_on_as_new_data():
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    assert_goes_on_only_with_new_data("instruct.yaml", "instruct")


def assert_goes_on_only_with_new_data(file, run, *keys):
    keys = [*keys, f"Engine.save_load.ckpt_dir={run}"]
    with pytest.raises(fleetx.InputError, match=r"(?s)training data, content: was.*new_data=true"):
        fleetx.train(fleetx.load_config(file, keys))
    keys += ["Engine.save_load.new_data=true"]
    fleetx.train(fleetx.load_config(file, [*keys, "Engine.max_steps=2"]))
    assert_same_bits(tensors(), tensors(run))
    fleetx.train(fleetx.load_config(file, keys))
    assert column("step") == [3, 4]


def test_an_exported_model_runs():
    config = fleetx.load_config(FILES / "finetune.yaml", [f"Inference.model_dir={FILES}/exported"])
    (result,) = fleetx.infer(config, ["two fish"])
    assert result.probabilities == pytest.approx({"few": 0.535114, "many": 0.464886}, abs=1e-5)


def write_mixed_folder():
    texts = {"README.md": "A card. " * 9, "train.txt": "one two " * 9, "val.txt": "three " * 9}
    write_files({f"mixed/{name}": text for name, text in texts.items()} | {"far/a.txt": "four"})
    Path("mixed/linked").symlink_to("../far")
    for name in ("a.jsonl.gz", "b.jsonl.zst", "c.parquet", "d.csv"):
        write_records(f"mixed/{name}", [{"text": f"{name} " * 5}])


def test_a_folder_that_now_gives_other_files_goes_on_as_new_data():
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    write_mixed_folder()
    assert_goes_on_only_with_new_data(
        "run.yaml", "on_a_folder", "Data.Train.dataset.input_dir=mixed"
    )
