"""Weights in FP8 and MXFP4, against transformers' own decoding."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fleetx
from fleetx import InputError
from fleetx.checkpoint.pretrained import open_architecture, open_pretrained
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from tests.families import peer_of
from tests.models.test_families import edit_config

WEIGHTS = Path("hf/model.safetensors")
UP = "model.layers.0.mlp.up_proj.weight"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
BLOCKS = FP8 | {"weight_block_size": [4, 16]}  # which leave a rest of 24 columns, or of 14 rows
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def compressed(inputs=None, **weights):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    group |= {"input_activations": inputs or {"dynamic": True}, "targets": ["Linear"]}
    method = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return method | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def publish(stored, decoded, settings):
    """`hf` gets the quantized tensors, and `plain` their values."""
    Path("plain").mkdir()
    Path("plain/config.json").write_text(Path("hf/config.json").read_text())
    save_file(decoded, "plain/model.safetensors")
    save_file(stored, WEIGHTS)
    edit_config(quantization_config=settings)


def in_fp8(settings, block, ending="_scale_inv", scale_type=torch.float32):
    stored = load_file(WEIGHTS)
    decoded = dict(stored)
    for name, values in list(stored.items()):
        if (
            not name.endswith(("proj.weight", "mqa.weight", "qkv.weight", "z.weight"))
            or "o_proj" in name
            or values.ndim > 2
        ):
            continue
        (rows, columns), (height, width) = values.shape, [*map(min, block, values.shape)]
        grid = -(-rows // height), -(-columns // width)
        if scale_type in (torch.uint8, torch.float8_e8m0fnu):
            scales = torch.randint(120, 128, grid, dtype=torch.uint8).view(scale_type)
        else:
            scales = torch.rand(grid).to(scale_type)
        # transformers decodes only whole blocks.
        padded = (20 * torch.randn(grid[0] * height, grid[1] * width)).to(torch.float8_e4m3fn)
        whole = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)
        decoded[name] = whole[:rows, :columns].contiguous()
        stored |= {name: padded[:rows, :columns].contiguous(), name + ending: scales}
    publish(stored, decoded, settings)


def in_mxfp4():
    peer_of("gpt_oss", hidden_size=64, intermediate_size=96)
    stored = load_file(WEIGHTS)
    decoded = dict(stored)
    for name in [x for x in stored if x.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 130, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    publish(stored, decoded, MXFP4)


def assert_every_slice_is_decoded():
    found, expected = (open_pretrained(x, ControlPlane()).weights for x in ("hf", "plain"))
    assert found.shapes == expected.shapes
    random = np.random.default_rng(0)
    for name, shape in expected.shapes.items():
        values = expected.read(whole := Shard.whole(name, shape))
        np.testing.assert_array_equal(found.read(whole), values)
        starts = [int(random.integers(n)) for n in shape]
        sizes = [int(random.integers(n - x)) + 1 for n, x in zip(shape, starts, strict=True)]
        shard = Shard(name, shape, tuple(starts), tuple(sizes))
        np.testing.assert_array_equal(found.read(shard), values[shard.slices])


@pytest.mark.parametrize(
    ("name", "settings", "how"),
    [
        ("deepseek_v3", BLOCKS, [(4, 16)]),
        ("qwen3", BLOCKS, [(4, 16), "_scale_inv", torch.bfloat16]),
        ("qwen3", BLOCKS | {"scale_fmt": "ue8m0"}, [(4, 16), "_scale_inv", torch.uint8]),
        ("phi3", BLOCKS | {"scale_fmt": "ue8m0"}, [(4, 16), "_scale_inv", torch.float8_e8m0fnu]),
        ("llama", FP8, [(128, 128)]),
        ("qwen3_5 with uneven heads", BLOCKS, [(4, 16)]),
        ("qwen3_5_moe", BLOCKS, [(4, 16), "_scale_inv", torch.bfloat16]),
        ("qwen3_next with a dense block", BLOCKS, [(4, 16)]),
        ("glm4_moe", compressed(), [(1, 999), "_scale"]),
        ("llama", compressed(strategy="block", block_structure=[8, 8]), [(8, 8), "_scale"]),
    ],
)
def test_fp8_is_decoded_for_any_shard(name, settings, how):
    peer_of(name)
    in_fp8(settings, *how)
    assert_every_slice_is_decoded()


@pytest.mark.parametrize("shape", [(), (1,)])
def test_fp8_may_have_one_scale_for_a_tensor(shape):
    peer_of("llama")
    in_fp8(FP8 | {"weight_block_size": None}, (999, 999))
    stored = load_file(WEIGHTS)
    save_file({x: y.reshape(shape) if "scale" in x else y for x, y in stored.items()}, WEIGHTS)
    assert_every_slice_is_decoded()


def test_mxfp4_is_decoded_for_any_shard_and_goes_back_as_floats(logged):
    in_mxfp4()
    assert_every_slice_is_decoded()
    fleetx.convert("hf", "back", "hf")
    assert "MXFP4 to float32" in logged.text
    assert "quantization_config" not in Path("back/config.json").read_text()
    found, expected = (load_file(f"{x}/model.safetensors") for x in ("back", "plain"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq', which is not supported"),
        ("fp8", "quantization_config is 'fp8'"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme 'static'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        (FP8 | {"weight_block_size": [0, 1]}, "weight_block_size is"),
        (compressed() | {"format": "pack-quantized"}, "format 'pack-quantized'"),
        (compressed() | {"transform_config": {"u": {}}}, "transform_config"),
        (compressed() | {"config_groups": {"a": {}}}, r"a\.weights is None"),
        (compressed(strategy="group"), "strategy 'group'"),
        (compressed(inputs={"dynamic": False}), r"input_activations\.dynamic False"),
    ],
)
def test_config_json_alone_tells_what_is_refused(settings, message):
    Path("hf").mkdir()
    Path("hf/config.json").write_text('{"model_type": "llama"}')
    edit_config(quantization_config=BLOCKS)
    assert open_architecture("hf", None)[0].hidden_size == 4096
    edit_config(quantization_config=settings)
    with pytest.raises(InputError, match=message):
        open_architecture("hf", None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale_inv": None}, r"lacks the tensor .*up_proj\.weight_scale_inv"),
        ({f"{UP}_scale_inv": torch.ones(2, 10)}, r"shape \[2, 10\], but .* need \[10, 2\]"),
        ({f"{UP}_scale_inv": torch.ones(10, 2, dtype=torch.int32)}, "holds I32 values"),
        ({f"{UP}_scale_inv": torch.full((10, 2), 3e38)}, "weights must be finite"),
        ({UP: torch.ones(40, 24)}, "weight_scale_inv, for which Llama has no place"),
    ],
)
def test_scales_that_do_not_fit_are_an_error(changes, message):
    peer_of("llama")
    in_fp8(BLOCKS, (4, 16))
    stored = load_file(WEIGHTS) | changes
    save_file({name: values for name, values in stored.items() if values is not None}, WEIGHTS)
    with pytest.raises(InputError, match=message):
        fleetx.convert("hf", "back", "hf")
