from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError, load_config
from fleetx.config.document import shipped_configs
from fleetx.config.loader import load_config_for_one_process
from fleetx.config.resolve import for_inference
from tests.helpers import ROOT


def load(text="", *overrides, **files):
    for name, content in {"my": text, **files}.items():
        Path(f"{name}.yaml").write_text(content)
    return load_config("my.yaml", overrides)


def refusal(*arguments, **files):
    with pytest.raises(InputError) as caught:
        load(*arguments, **files)
    return str(caught.value)


def test_an_empty_file_is_a_whole_configuration():
    config = load()
    assert (config.global_.global_batch_size, config.engine.max_steps) == (8, 1000)


def test_numbers_in_exponent_form():
    config = load(
        "Optimizer: {lr: {max_lr: 2e-5}}", "Engine.max_steps=1e5", "Optimizer.epsilon=2e-5"
    )
    assert (config.optimizer.lr.max_lr, config.optimizer.epsilon) == (2e-5, 2e-5)
    assert config.engine.max_steps == 100_000


@pytest.mark.parametrize("name", ["2024", "1e5", "no", "a #b: c", "résumé 007", "a=b"])
def test_a_path_stays_as_it_was_typed(name):
    assert load("", f"Engine.save_load.output_dir={name}").engine.save_load.output_dir == name


def test_mappings_merge_lists_replace_and_blanks_reset():
    Path("sub").mkdir()
    base = "Model: {num_layers: 3, hidden_size: 48, no_recompute_layers: [0, 1]}\nGlobal: {seed: 5}"
    child = "_base_: sub/middle.yaml\nModel: {no_recompute_layers: [2]}\nGlobal:\n  seed:"
    config = load(child, **{"sub/middle": "_base_: base.yaml", "sub/base": base})
    assert (config.model.num_layers, config.model.no_recompute_layers) == (3, [2])
    assert config.global_.seed == 1024


def test_inherited_false_drops_the_base():
    child = "_base_: base.yaml\nModel: {_inherited_: False, hidden_size: 48}"
    config = load(child, base="Model: {num_layers: 3}")
    assert (config.model.num_layers, config.model.hidden_size) == (12, 48)


def test_overrides_index_lists_and_take_yaml():
    config = load(
        "_base_: gpt_tiny",
        "Data.Train.dataset.split[1]=7",
        "Data.Train.dataset.input_dir=[{path: a, weight: 3}, b]",
        "Data.Train.dataset.input_dir.0.weight=2",
        "Optimizer.grad_clip=",
        "Optimizer.name=sgd",
    )
    dataset = config.data.train.dataset
    assert dataset.split == [90, 7, 0]
    assert [(source.path, source.weight) for source in dataset.input_dir] == [("a", 2), ("b", 1)]
    assert (config.optimizer.grad_clip, config.optimizer.name) == (None, "SGD")


def test_anchors_and_merge_keys():
    text = "Data:\n Train: {dataset: &d {input_dir: a}}\n Eval: {dataset: {<<: *d, max_seq_len: 8}}"
    assert load(text).data.eval.dataset.input_dir[0].path == "a"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_from_windows(encoding):
    Path("my.yaml").write_bytes("# é\r\nGlobal:\r\n  seed: 3\r\n".encode(encoding))
    assert load_config("my.yaml").global_.seed == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Optimizer:\n  weigth_decay: 1",
            "my.yaml:2: unknown key Optimizer.weigth_decay; did you mean weight_decay?",
        ),
        ("Engine:\n  seed: 1", "my.yaml:2: unknown key Engine.seed; did you mean Global.seed?"),
        ("model: {}", "did you mean Model?"),
        ("Global:\n  seed: 1\n  seed: 2", "my.yaml:3: seed is given twice, first at my.yaml:2"),
        ("\n_base_: my.yaml", "my.yaml:2: _base_ forms a cycle: my.yaml -> my.yaml"),
        ("_base_: gpt_tinny", "did you mean gpt_tiny?"),
        ("Engine: {max_steps: true}", "my.yaml:1: Engine.max_steps is 'true', but should be a"),
        ("Engine: {max_steps: 1.5}", "Engine.max_steps is '1.5', but should be a valid integer"),
        ("Engine: {max_steps: -2}", "should be -1 or more"),
        ("Model: {hidden_dropout_prob: 1}", "should be less than 1"),
        ("Optimizer: {epsilon: nan}", "Optimizer.epsilon"),
        ("Model: 3", "Model is '3', but should be a mapping"),
        ("- a", "a configuration is a mapping"),
        ("Model:\n\t x: 1", "my.yaml:2: invalid YAML"),
        ("Model: !!python/object/apply:os.getcwd []", "is not allowed"),
        ("Model: &a {name: *a}", "nested over 32"),
        ("Model: {num_attention_heads: 5}", "does not divide the hidden size 768; use 1, 2, 3"),
        ("Model: {no_recompute_layers: [12]}", "layers are 0 to 11"),
        ("Data: {Eval: {dataset: {max_seq_len: 2000}}}", "beyond the model's 1024 positions"),
        ("Data: {Train: {dataset: {split: [0, 0, 0]}}}", "has no weight above 0"),
        ("Data: {Train: {dataset: {input_dir: [{weight: 1}]}}}", "needs the key path"),
        ("Optimizer: {momentum: 0.9}", "is for SGD"),
        ("Optimizer: {lr: {max_lr: 1e-5, min_lr: 1e-4}}", "above max_lr"),
        ("Engine: {max_steps: -1}", "has no last step"),
        ("Engine: {save_load: {keep_last: 0}}", "should be 1 or more, or -1 for no limit"),
        ("Data: {Train: {dataset: {hold_out: 0.1}}}", "hold_out is for finetuning sets"),
    ],
)
def test_errors_name_the_place_and_the_cause(text, message):
    assert message in refusal(text)


def test_an_error_in_a_base_or_an_override_names_that():
    assert refusal("_base_: base.yaml", base="\nNo: 1").startswith("base.yaml:2: unknown key No")
    assert refusal("", "Model.depth=1").startswith("-o Model.depth=1: unknown key")
    assert "has the form" in refusal("", "Model.num_layers")
    assert "has no item 3" in refusal("_base_: gpt_tiny", "Data.Train.dataset.split.3=1")


def test_aliases_cannot_expand_without_bound():
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "expands to over" in refusal("\n".join(["a0: &a0 x", *lines]))


def test_a_new_schedule_drops_the_old_keys_but_a_stray_key_is_refused():
    lr = load("_base_: gpt_tiny", "Optimizer.lr.name=Constant").optimizer.lr
    assert (lr.learning_rate, lr.max_lr) == (1e-3, None)
    assert "is not a key of Cosine" in refusal("_base_: gpt_tiny", "Optimizer.lr.learning_rate=1")
    assert load("Optimizer: {lr: {learning_rate: 1, warmup: 5}}").optimizer.lr.name.startswith(
        "Lin"
    )


def test_eval_takes_blanks_from_train_but_not_the_split_of_another_input():
    same = load("_base_: gpt_tiny", "Data.Eval.dataset.max_seq_len=8").data.eval.dataset
    other = load("_base_: gpt_tiny", "Data.Eval.dataset.input_dir=val.txt").data.eval.dataset
    assert (same.split, other.split) == ([90, 10, 0], None)


def test_inference_keeps_only_the_column_names_of_the_data():
    keys = "Data.Train.dataset={name: InstructionDataset, input_dir: a, prompt_field: question}"
    dataset = for_inference(load("", keys)).data.train.dataset
    assert (dataset.prompt_field, dataset.input_dir) == ("question", None)


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("Model.num_hidden_layers=2", "Model.num_layers"),
        ("Model.moe_configs.moe_k=2", "Model.moe_configs.top_k"),
        ("Model.first_k_dense_replace=2", "Model.mlp_only_layers"),
        ("Model.architecture=gemma3", "gemma3_text"),
    ],
)
def test_hugging_faces_spelling_gets_ours_as_a_hint(override, hint):
    with pytest.raises(InputError, match=f"did you mean {hint}"):
        load_config("gpt_tiny", [override])


def test_the_nearest_layout_leaves_an_automatic_micro_batch_alone():
    with pytest.raises(InputError, match="nearest layout") as error:
        load_config("ernie4_5_21B_A3B_sft")
    config = load_config("ernie4_5_21B_A3B_sft", str(error.value).partition(" -o ")[2].split())
    assert (config.global_.global_batch_size, config.global_.chooses_micro_batch) == (32, True)


SHIPPED = [*shipped_configs().values(), *(ROOT / "projects").glob("*/*.yaml")]


@pytest.mark.parametrize("path", sorted(SHIPPED), ids=lambda path: path.stem)
def test_a_resolved_configuration_loads_as_itself(path):
    config = load_config_for_one_process(str(path), [])
    assert load(yaml.safe_dump(config.as_dict())).as_dict() == config.as_dict()
    assert not config.origins.spellings


WORDS = "Model Data Train dataset split input_dir lr Optimizer Engine max_steps _base_ << 0 -1 1e9"
WORDS += " root sampler shuffle Quantization enable Compress moe_configs gate"
FRAGMENTS = st.sampled_from([*WORDS.split(), *": ,.=[]{}&*!'\"#\n\t\0-", ": ", "\n  ", "~"])


@given(st.lists(FRAGMENTS, max_size=14).map("".join), st.lists(FRAGMENTS, max_size=8).map("".join))
def test_any_text_loads_or_is_refused_clearly(text, override):
    for arguments in ([text], ["_base_: gpt_tiny", override]):
        try:
            assert load(*arguments).global_.global_batch_size > 0
        except InputError as error:
            assert str(error)


@pytest.mark.parametrize(
    "key", ["Engine.mlflow", "Generation.top_n_sigma", "Model.num_hidden_heads"]
)
def test_only_a_near_spelling_is_offered(key):
    with pytest.raises(InputError, match="the keys here are"):
        load_config("gpt_tiny", [f"{key}=1"])
