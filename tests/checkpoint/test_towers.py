"""A text tower goes back out beside the towers that it came with."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint.formats import huggingface
from fleetx.data.tokenizers.library import ByteTokenizer
from tests.checkpoint.test_peft import trained_by_peft
from tests.checkpoint.test_peft_families import RUN, in_peft
from tests.checkpoint.test_published import WEIGHTS, assert_loads_whole, vision_model
from tests.checkpoint.test_quantized import BLOCKS, in_fp8
from tests.families import peer_of
from tests.finetuning import CLASSIFY, prepare
from tests.helpers import our_logits, train
from tests.mock_hub import serving_hub
from tests.models.test_families import assert_close, edit_config, loaded
from tests.peers import random_model, their_logits

WHOLE = transformers.AutoModelForImageTextToText
TEXT, IMAGE, SOUND = b"To be, or not", 250, 249
FULL = ["Model.pretrained=hf", "Data.Train.dataset.max_seq_len=16", "Engine.max_steps=1"]
FULL += ["Optimizer.lr={name: Constant, learning_rate: 0.02}"]
HEAD = {"mtp.fc.weight": torch.ones(24, 48), "mtp.layers.0.mlp.up_proj.weight": torch.ones(40, 24)}
PROCESSOR = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 1}


def qwen(kind="qwen3_5", is_tied=False):
    """Saved in the folder `hf` with the keys, the names and the prediction head of Qwen's own."""
    text = random_model(f"{kind}_text", tie_word_embeddings=is_tied)
    keys = text.config.to_diff_dict() | {"attn_output_gate": True, "mtp_num_hidden_layers": 1}
    keys |= {"mamba_ssm_dtype": "float32", "mlp_only_layers": [], "full_attention_interval": 2}
    keys["rope_parameters"] |= {"mrope_section": [1, 0, 1], "mrope_interleaved": True}
    keys["rope_parameters"] |= {"partial_rotary_factor": 0.5, "rope_theta": 20.0}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    vision |= {"temporal_patch_size": 1, "out_hidden_size": 24, "num_position_embeddings": 4}
    tokens = {"image_token_id": IMAGE, "video_token_id": 251}
    tokens |= {"vision_start_token_id": 252, "vision_end_token_id": 253}
    model = around(text, kind, text_config=keys, vision_config=vision, **tokens)
    edit_tensors(HEAD)
    Path("hf/preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model


def gemma4(name):
    """It also hears, and its images see their own later tokens."""
    text = peer_of(name, pad_token_id=0, use_bidirectional_attention="vision")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8}
    vision |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}
    audio = sizes | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 8}
    keys = {"text_config": text.config.to_dict(), "vision_config": vision, "audio_config": audio}
    model = around(text, "gemma4", **keys, image_token_id=IMAGE, audio_token_id=SOUND)
    if text.config.num_kv_shared_layers:
        edit_tensors({"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(32, 24)})
    return model


def around(text, kind, **keys):
    keys["tie_word_embeddings"] = text.config.tie_word_embeddings
    model = WHOLE.from_config(transformers.AutoConfig.for_model(kind, **keys))
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    shutil.rmtree("hf")
    model.save_pretrained("hf", save_original_format=False)
    return model


def loaded_whole(folder):
    return WHOLE.from_pretrained(folder)


def edit_tensors(changes):
    save_file(load_file(path := Path("hf", WEIGHTS)) | changes, path)


def with_an_image(model):
    """The logits of a text around an image, and around a sound if the model hears."""
    torch.manual_seed(1)
    if model.config.model_type == "gemma3":
        image = {"pixel_values": torch.randn(1, 3, 8, 8)}
        tokens = torch.tensor([[*b"To", *[IMAGE] * 4, *b"be"]])
        image["token_type_ids"] = (tokens == IMAGE).long()
    elif model.config.model_type == "gemma4":
        grid = torch.cartesian_prod(torch.arange(4), torch.arange(4))
        image = {"pixel_values": torch.rand(1, 16, 12), "image_position_ids": grid[None]}
        image |= {"input_features": torch.randn(1, 8, 8)}
        image |= {"input_features_mask": torch.ones(1, 8, dtype=torch.bool)}
        tokens = torch.tensor([[*b"To", *[IMAGE] * 4, *b"be", SOUND, SOUND, *b"or"]])
        image["mm_token_type_ids"] = (tokens == IMAGE).long()
    else:
        image = {"pixel_values": torch.randn(24, 12), "image_grid_thw": torch.tensor([[1, 4, 6]])}
        tokens = torch.tensor([[*b"To", 252, *[IMAGE] * 6, 253, *b"be"]])
        image["mm_token_type_ids"] = (tokens == IMAGE).long()
    with torch.no_grad():
        return model(tokens, **image).logits


def beside_the_text(folder):
    found = {
        x: y for path in Path(folder).glob("*.safetensors") for x, y in load_file(path).items()
    }
    others = (x for x in found if "language_model" not in x and x != "lm_head.weight")
    return {x: (found[x].dtype, found[x].flatten().view(torch.uint8).tolist()) for x in others}


def assert_has_the_towers(source, target="whole", original="hf", **options):
    fleetx.convert(source, target, "hf", **options)
    assert beside_the_text(target) == beside_the_text(original) != {}


MODELS = {
    "qwen3_5": lambda: qwen(is_tied=True),
    "qwen3_5_moe": lambda: qwen("qwen3_5_moe"),
    "gemma3": lambda: vision_model(tie_word_embeddings=False, image_token_index=IMAGE),
    "gemma4": lambda: gemma4("gemma4_text"),
    "gemma4 with experts": lambda: gemma4("gemma4_text with experts"),
}


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", [*list(MODELS)[:-1], *slow("gemma4 with experts")])
def test_a_model_comes_back_with_its_names_and_sees_images_as_before(name, logged):
    peer = MODELS[name]()
    assert_close(our_logits("hf", TEXT), their_logits(peer, TEXT))
    fleetx.convert("hf", "ours", "fleetx")
    logged.clear()
    assert_has_the_towers("ours")
    assert (
        re.search("copied from .*the vision tower", logged.text) and "left out" not in logged.text
    )
    assert load_file(Path("whole", WEIGHTS)).keys() == load_file(Path("hf", WEIGHTS)).keys()
    model = assert_loads_whole("whole", WHOLE)
    assert model.config.architectures == [type(peer).__name__]
    assert_close(with_an_image(model), with_an_image(peer))

    fleetx.convert("hf", "text", "hf", towers="none")
    assert "left out the vision tower" in logged.text
    assert_close(their_logits(assert_loads_whole("text"), TEXT), their_logits(peer, TEXT))


@pytest.mark.parametrize("keys", ["Model.rope_theta=50", "Model.lora={rank: 2, alpha: 20}"])
def test_a_run_goes_out_with_its_own_text_tower(keys, monkeypatch):
    peer = qwen()
    train(*FULL, keys, out="first")
    train(*FULL, keys, "Engine.max_steps=2", out="first")
    train(*FULL, "Model.pretrained=first")
    shutil.rmtree("first")
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 30000)
    assert_has_the_towers("out")
    expected, model = our_logits("out", TEXT), assert_loads_whole("whole", WHOLE)
    assert abs(expected - their_logits(peer, TEXT).numpy()).max() > 0.1
    for reader in (model, loaded("whole")):
        assert_close(their_logits(reader, TEXT), expected)
    assert_close(our_logits("whole", TEXT), expected)
    assert model.config.text_config.rope_parameters["mrope_section"] == [1, 0, 1]
    assert model.config.text_config.mtp_num_hidden_layers == 1
    assert json.loads(Path("whole/preprocessor_config.json").read_text()) == PROCESSOR


def test_the_towers_keep_their_types_and_any_values():
    qwen()
    odd = {"bound": torch.tensor(-torch.inf), "steps": torch.arange(3), "odd": torch.ones(3).half()}
    edit_tensors({f"model.visual.{name}": values for name, values in odd.items()})
    assert_has_the_towers("hf", dtype="bfloat16")
    found = load_file(Path("whole", WEIGHTS))
    wide = {x for x in found if "language_model" in x and found[x].dtype != torch.bfloat16}
    assert {x.split("linear_attn.")[1] for x in wide} == {"A_log", "norm.weight"}
    assert WHOLE.from_pretrained("whole").dtype == torch.bfloat16


def test_a_model_in_fp8_goes_out_decoded():
    qwen()
    in_fp8(BLOCKS, (4, 16))
    assert "mtp.layers.0.mlp.up_proj.weight_scale_inv" in load_file(Path("hf", WEIGHTS))
    assert_has_the_towers("hf", original="plain")
    assert_close(with_an_image(loaded_whole("whole")), with_an_image(loaded_whole("plain")))


@pytest.mark.parametrize(
    "change",
    [
        lambda: shutil.rmtree("hf"),
        lambda: edit_tensors({"model.visual.pos_embed.weight": torch.ones(4, 8)}),
        lambda: edit_config(image_token_id=3),
        lambda: Path("hf/preprocessor_config.json").write_text("{}"),
    ],
)
def test_towers_that_are_gone_or_have_changed_are_never_taken(change):
    qwen()
    train(*FULL)
    shutil.copytree("hf", "copy")
    change()
    train(*FULL, "Engine.max_steps=2")
    with pytest.raises(InputError, match=r"hf (has changed|does not exist)\. Name .* --towers"):
        fleetx.convert("out", "whole", "hf")
    assert_has_the_towers("out", original="copy", towers="copy")
    fleetx.convert("out", "text", "hf", towers="none")
    assert assert_loads_whole("text").config.mtp_num_hidden_layers == 0


def test_a_run_finds_towers_that_have_moved_with_it():
    qwen()
    train(*FULL)
    Path("moved").mkdir()
    for name in ("hf", "out"):
        Path(name).rename(f"moved/{name}")
    assert_has_the_towers("moved/out", original="moved/hf")


def test_a_run_takes_the_towers_of_the_commit_that_it_began_with():
    qwen()
    shutil.copytree("hf", "first")
    with serving_hub() as hub:
        hub.publish("hf")
        train(*FULL, "Model.pretrained=org/open")
        edit_tensors({"model.visual.pos_embed.weight": torch.ones(4, 8)})
        hub.publish("hf")
        assert_has_the_towers("out", original="first")
    assert Path("whole/preprocessor_config.json").exists()


def test_a_processor_that_the_hub_does_not_deliver_is_an_error():
    qwen()
    with serving_hub() as hub:
        hub.publish("hf")
        train(*FULL, "Model.pretrained=org/open")
        hub.failing = {""}
        with pytest.raises(InputError, match="could not be fetched"):
            fleetx.convert("out", "whole", "hf")


def test_the_processor_of_an_export_prepares_a_chat_with_an_image_as_before():
    vision_model(
        is_published=False, boi_token_index=257, eoi_token_index=258, image_token_index=259
    )
    roles = {f"{kind}_token": f"<{kind}>" for kind in ("boi", "eoi", "image")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=ByteTokenizer().as_library().backend,
        eos_token="<|endoftext|>",
        extra_special_tokens=roles,
    )
    template = "{% for x in messages[0].content %}{{ x.text or '<boi>' }}{% endfor %}"
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8}, image_std=[3] * 3)
    before = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    before.save_pretrained("hf")
    fleetx.convert("hf", "ours", "fleetx", vocab_size=260)
    fleetx.convert("ours", "whole", "hf")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 7, 3), dtype=np.uint8))
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    chat, how = [{"role": "user", "content": content}], {"tokenize": True, "return_dict": True}
    after = transformers.AutoProcessor.from_pretrained("whole")
    found, expected = (x.apply_chat_template(chat, **how) for x in (after, before))
    assert found["input_ids"][0].count(tokenizer.image_token_id) == 4
    np.testing.assert_equal(dict(found), dict(expected))
    text = [assert_loads_whole(x, WHOLE).model.language_model for x in ("whole", "hf")]
    assert_close(*(x(torch.tensor([[*TEXT]])).last_hidden_state.detach() for x in text))


def test_towers_that_do_not_fit_are_refused():
    random_model("qwen3_5_text", "wider", hidden_size=32)
    qwen()
    for source, to, options, message in [
        ("wider", "hf", {"towers": "hf"}, "hf has a text tower of another architecture"),
        ("hf", "fleetx", {"towers": "wider"}, "wider holds no multimodal model"),
        ("hf", "gguf", {"towers": "hf"}, "cannot take --towers"),
        ("hf", "hf", {"vocab_size": 200}, "need the image_token_id 250, but only 200 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            fleetx.convert(source, "target", to, **options)


def test_a_classifier_keeps_the_vision_tower_but_no_prediction_head():
    prepare()
    qwen()
    train(*CLASSIFY, "Model.pretrained=hf", "Engine.max_steps=2")
    task = transformers.AutoModelForSequenceClassification
    fleetx.convert("out", "whole", "hf")
    fleetx.convert("out", "text", "hf", towers="none")
    whole, text = (assert_loads_whole(x, task) for x in ("whole", "text"))
    assert whole.config.architectures == [type(whole).__name__] != text.config.architectures
    assert whole.config.id2label == text.config.id2label
    assert_close(their_logits(whole, TEXT), their_logits(text, TEXT))
    assert not HEAD.keys() & beside_the_text("whole").keys()


@pytest.mark.parametrize("name", ["qwen3_5_moe", *slow("gemma4", "gemma4 with experts")])
def test_peft_loads_our_adapter_onto_either_class(name):
    peer = MODELS[name]()
    train(*RUN, "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    expected = our_logits("out", TEXT)
    assert abs(expected - their_logits(peer, TEXT).numpy()).max() > 0.1
    assert_close(their_logits(in_peft(peer), TEXT), expected)
    assert_close(our_logits("adapter", TEXT), expected)
    fleetx.convert("out", "for_text", "peft", towers="none")
    fleetx.convert("hf", "text", "hf", towers="none")
    assert_close(their_logits(in_peft(loaded("text"), "for_text"), TEXT), expected)


@pytest.mark.parametrize("load", [loaded, loaded_whole])
def test_we_load_an_adapter_of_either_class(load, logged):
    qwen()
    adapted = trained_by_peft(load("hf"), target_modules="all-linear")
    assert_close(our_logits("adapter", TEXT), their_logits(adapted, TEXT))
    if load is loaded_whole:  # so it has changed the vision tower, too
        fleetx.convert("adapter", "text", "hf")
        assert type(loaded("text").config) is transformers.Qwen3_5TextConfig
        assert not Path("text/preprocessor_config.json").exists()
        for name, factor in adapted.named_parameters():
            if "visual" in name and "lora_B" in name:
                factor.data.zero_()
        adapted.save_pretrained("adapter")
    assert_has_the_towers("adapter")
    assert_close(their_logits(loaded_whole("whole"), TEXT), their_logits(adapted, TEXT))
