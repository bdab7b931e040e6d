"""Each family and each of its options, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import huggingface
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.mesh import Layout
from fleetx.objectives import module_class
from fleetx.objectives.pretrain import Pretrain
from fleetx.spec.families import FAMILIES
from tests.families import DISTINCT, MODELS, peer_of
from tests.finetuning import BASE, CLASSIFY, INSTRUCT, LESSONS, ROWS, write_csv, write_lines
from tests.helpers import (
    assert_same_bits,
    column,
    our_logits,
    relative_error,
    small_config,
    tensors,
    train,
    trained_config,
)
from tests.peers import END, LLAMA3, random_model, their_logits

TOKENS = b"\0To be, or not to be\xff"
NO_DROPOUT = "Model={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"
SMALL_HEADS = "head_dim: 16, linear_num_key_heads: 2, linear_num_value_heads: 4"
SMALL_HEADS += ", linear_key_head_dim: 8, linear_value_head_dim: 8"
ONE_PLAIN_STEP = "Optimizer={name: SGD, grad_clip: , weight_decay: 0, lr: {learning_rate: 1}}"


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def edit_config(folder="hf", without=(), **changes):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


def assert_same_gradients(peer, *overrides, logits_of=None):
    """One step of SGD at the rate 1 subtracts the gradient."""
    overrides = [
        "Model.pretrained=hf",
        "Data.Train.dataset.max_seq_len=16",
        NO_DROPOUT,
        ONE_PLAIN_STEP,
        *overrides,
    ]
    train(*overrides, "Engine.max_steps=1")
    fleetx.convert("out", "stepped", "hf")
    batch = Pretrain(small_config(*overrides), Layout()).build_data("train").batch(range(4))
    tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
    logits = logits_of(tokens) if logits_of else peer(tokens).logits
    (loss := torch.nn.functional.cross_entropy(logits.mT, labels)).backward()
    assert column("loss") == [pytest.approx(loss.item(), abs=1e-5)]
    stepped = loaded("stepped").state_dict()
    for name, parameter in peer.named_parameters():
        found = (parameter - stepped[name]).detach()
        if not parameter.requires_grad:  # a selection bias
            assert not found.any()
            continue
        assert_close(found, parameter.grad)
        assert relative_error(found, parameter.grad) < 1e-4 or parameter.grad.norm() < 1e-2, name


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_before_and_after_a_round_trip(name):
    peer = peer_of(name)
    expected = their_logits(peer, TOKENS)
    assert_close(our_logits("hf", TOKENS), expected)
    fleetx.convert("hf", "ours", "fleetx")
    Path("hf").rename("original")
    fleetx.convert("ours", "hf", "hf")
    assert_close(their_logits(loaded("hf"), TOKENS), expected)
    assert_close(our_logits("hf", TOKENS, "Model.fuse_attn_qkv=false"), expected)
    assert_same_gradients(peer)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "mistral",
        "qwen3 with an early window",
        "untied gpt2",
        "granitemoe",
        "dense",
        *DISTINCT,
    ],
)
def test_decoding_continues_as_transformers_does(name):
    peer, prompts = peer_of(name), ["To be, or", "a"]
    greedy = "Generation={decode_strategy: greedy_search, max_dec_len: 16}"
    config = trained_config("hf", "Model.tokenizer=bytes", greedy)
    expected = [
        peer.generate(torch.tensor([list(x.encode())]), max_new_tokens=16)[0, len(x) :].tolist()
        for x in prompts
    ]
    assert [x.token_ids for x in fleetx.generate(config, prompts)] == expected


@pytest.mark.parametrize(
    "name", ["yarn", "qwen3 with an early window", "untied gpt2", "granitemoe", "dense"]
)
def test_an_exported_model_continues_as_generate_does(name):
    peer_of(name)
    beams = "Generation={decode_strategy: beam_search, num_beams: 2, max_dec_len: 12}"
    config, prompts = trained_config("hf", "Model.tokenizer=bytes", beams), ["To be, or", "a"]
    fleetx.export(config)
    found, expected = fleetx.infer(config, prompts), fleetx.generate(config, prompts)
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "mistral", "exact gelu", *DISTINCT])
def test_masked_documents_are_each_computed_alone(name):
    peer = peer_of(name)
    texts = (json.dumps({"text": "bottles"[: 1 + n % 7] * (1 + n % 3)}) for n in range(40))
    Path("texts.jsonl").write_text("\n".join(texts))

    def one_by_one(tokens):
        assert (tokens[:, :-1] == END).sum() > 2
        rows = (row.tensor_split(torch.where(row[:-1] == END)[0] + 1) for row in tokens)
        return torch.stack([torch.cat([peer(x[None]).logits[0] for x in row]) for row in rows])

    dataset = "Data.Train.dataset={input_dir: texts.jsonl, mask_documents: true}"
    assert_same_gradients(peer, dataset, logits_of=one_by_one)
    with pytest.raises(InputError, match="mask_documents: was True"):
        train("Model.pretrained=hf", ONE_PLAIN_STEP, dataset.replace("true", "false"))


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}, LLAMA3])
def test_the_old_spelling_of_rope_loads(scaling):
    random_model()
    edit_config(without=["rope_parameters", "head_dim"], rope_theta=30, rope_scaling=scaling)
    assert_close(our_logits("hf", TOKENS), their_logits(loaded("hf"), TOKENS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "the type 'dynamic'"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope needs short_factor"),
        ({"rope_scaling": {"type": "linear"}}, r"rope_scaling\.factor"),
        ({"rope_scaling": "yarn"}, "should be an object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config .* must be absent"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "by the type of layer"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"attention_dropout": "0.1"}, "attention_dropout is '0.1'"),
        ({"is_causal": False}, "is_causal False is not supported"),
        ({"hidden_act": "relu2"}, "hidden_act 'relu2' is not supported"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3, which does not divide"),
        ({"num_key_value_heads": 4}, r"k_proj\.weight has the shape \[12, 24\]"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
        ({"model_type": "gemma"}, "the supported types are gpt2, llama, mistral, qwen2, qwen3"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(changes, message):
    random_model()
    edit_config(**changes)
    with pytest.raises(InputError, match=message):
        open_pretrained("hf", ControlPlane())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{num_key_value_heads: 2}", "of gpt2; unset it with -o Model.num_key_value_heads=$"),
        ("{architecture: llama, kv_lora_rank: 4}", "or set Model.architecture to deepseek_v3"),
        ("{architecture: llama, num_key_value_heads: 3}", "use 1, 2 or 4"),
        ("{architecture: llama, head_dim: 7}", "need an even size"),
        ("{architecture: llama, rope_scaling: {type: yarn, factor: 2}}", "needs original_max"),
        ("{architecture: mixtral, mlp_only_layers: [0]}", "set Model.architecture to qwen2_moe, "),
        ("{architecture: qwen3_moe, mlp_only_layers: [2]}", "names 2, but layers are 0 to 1"),
        ("{architecture: qwen3_moe, dense_ffn_hidden_size: 8}", "needs Model.mlp_only_layers"),
        ("{architecture: lama}", "llama"),
        ("{architecture: glm4_moe, mlp_only_layers: [1]}", "first_k_dense_replace cannot express"),
        ("{architecture: granitemoehybrid, nope_layers: [1]}", "must list all or none"),
        ("{architecture: phi3, partial_rotary_factor: 0.4}", "factor is 0.4, but rotary"),
        ("{architecture: phi3, rope_scaling: {type: linear, factor: 2}}", "Phi-3 only longrope"),
        ("{architecture: mixtral, moe_configs: {n_group: 2}}", "n_group is always 1 for Mixtral"),
        ("{architecture: glm4_moe, moe_configs: {n_group: 3}}", "does not divide the 128 experts"),
        ("{architecture: glm4_moe, moe_configs: {topk_group: 2}}", "above the 1 of n_group"),
        ("{architecture: glm4_moe, moe_configs: {n_group: 32}}", "4 experts in the chosen groups"),
    ],
)
def test_keys_that_do_not_fit_the_architecture_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small_config(f"Model={keys}")


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "gpt2"])
def test_a_model_from_scratch_learns_resumes_and_loads_in_transformers(kind):
    family = FAMILIES[kind]
    keys = "kv_lora_rank: 8" if "kv_lora_rank" in family.options else "num_key_value_heads: 2"
    keys += ", moe_configs: {num_experts: 4, top_k: 2}" if family.moe else ""
    keys += f", {SMALL_HEADS}" if "linear_key_head_dim" in family.options else ""
    model = f"Model={{architecture: {kind}, {keys}}}"
    train(model, "Engine.max_steps=12", out="whole")
    train(model)
    train(model, "Engine.max_steps=12")
    assert_same_bits(tensors(), tensors("whole"))
    assert column("loss")[-1] < column("loss")[0] - 1
    fleetx.convert("out", "hf", "hf")
    peer = loaded("hf")
    assert type(peer).__name__ == family.language_model_class
    assert_close(our_logits("out", TOKENS[:16]), their_logits(peer, TOKENS[:16]))
    with pytest.raises(InputError, match=r"Model\.rope_theta: was \d+\.0, is now 99"):
        train(model, "Model.rope_theta=99")


@pytest.mark.parametrize("name", DISTINCT)
def test_each_objective_starts_with_the_loss_that_transformers_gives(name):
    peer = peer_of(name, max_position_embeddings=128)
    write_lines("lessons.jsonl", LESSONS[10:14])
    train(*INSTRUCT, "Data.Train.dataset.pack=false", "Model.lora.rank=2", out="sft")
    module = module_class(config := small_config(*INSTRUCT))(config, Layout())
    samples = module.build_data("eval")
    batch = samples.batch(range(len(samples)))
    borders = np.flatnonzero(batch.positions == 0)[1:]
    logits = torch.cat([their_logits(peer, x) for x in np.split(batch.tokens.ravel(), borders)])
    expected = torch.nn.functional.cross_entropy(
        logits[batch.scored], torch.tensor(batch.targets).long()
    ).item()
    assert len(borders) == 3
    assert column("loss", "sft")[0] == pytest.approx(expected, abs=1e-5)

    pairs = [
        {"prompt": x["prompt"] + "?", "chosen": x["response"], "rejected": "no"} for x in LESSONS
    ]
    write_lines("pairs.jsonl", pairs[:8])
    train(*BASE, "Data.Train.dataset={name: PreferenceDataset, input_dir: pairs.jsonl}", out="dpo")
    first, second = column("loss", "dpo")
    assert first == pytest.approx(np.log(2), abs=1e-5) and second != first
    write_csv("rows.csv", ROWS)
    train(*CLASSIFY, "Engine.num_train_epochs=2", out="classify")
    before, *_, after = column("loss", "classify", "eval")
    assert after < before == pytest.approx(np.log(3))


def test_only_gpt2_has_dropout_by_default():
    random_model()
    for overrides, expected in [
        ([], 0.1),
        (["Model.architecture=llama"], 0),
        (["Model.pretrained=hf"], 0),
        (["Model={pretrained: hf, hidden_dropout_prob: 0.1}"], 0.1),
    ]:
        assert (
            Pretrain(small_config(*overrides), Layout()).setup.spec.hidden_dropout_prob == expected
        )


def test_gemmas_positions_include_its_scaling():
    peer_of("gemma3_text scaled")
    assert open_pretrained("hf", ControlPlane()).spec.context_length == 32


def test_no_default_takes_all_of_131072_positions():
    random_model(max_position_embeddings=131072)
    module = Pretrain(small_config("Model.pretrained=hf"), Layout())
    assert module.build_data("train").tokens_per_sample == 2048
    assert max(max(shape) for shape in module.setup.spec.shapes().values()) == 257


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shards_are_written_in_the_dtype_asked_for(dtype, monkeypatch):
    peer = random_model("qwen3")
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 15000)
    fleetx.convert("hf", "short", "hf", dtype=dtype)
    files = list(Path("short").glob("model-*.safetensors"))
    found = {name: x for file in files for name, x in load_file(file).items()}
    expected = peer.to(getattr(torch, dtype)).state_dict()
    assert len(files) > 2
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], x) for name, x in expected.items())
    assert transformers.AutoModelForCausalLM.from_pretrained("short").dtype == peer.dtype


def test_what_a_format_cannot_hold_is_refused():
    peer = random_model("qwen3")
    peer.model.norm.weight.data[0] = 1e5
    peer.save_pretrained("hf")
    for to, options, message in [
        ("hf", {"dtype": "float16"}, r"model\.norm\.weight holds 100000, which float16"),
        ("hf", {"dtype": "q8_0"}, "use float32, float16 or bfloat16"),
        ("hf", {"qkv": "fused"}, "only unfused QKV for Qwen3"),
        ("hf", {"revision": "v1"}, "a local path, so it has no revision"),
        ("pdparams", {}, "has architecture: qwen3"),
        ("gptc", {}, "only the standard GPT-2"),
        ("paddlenlp", {}, "holds GPT-2, Llama and Qwen2, not Qwen3"),
        ("gguf", {}, "needs a tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            fleetx.convert("hf", "target", to, **options)
    assert [path.name for path in Path().iterdir()] == ["hf"]
