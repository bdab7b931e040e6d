import numpy as np
import pytest
import torch

import fleetx
from tests.finetuning import INSTRUCT, NO_DROPOUT, QUANTIZE, evaluate, prepare
from tests.helpers import TEXT, assert_same_bits, column, our_logits, tensors, train
from tests.peers import names_in_transformers

RUN = ["Model.pretrained=hf", QUANTIZE]
PACT = "Compress.Quantization={activation_preprocess_type: pact, pact_alpha: 2}"


@pytest.fixture(autouse=True)
def base():
    return prepare()


def rounded(x, scale):
    step = scale / 7
    return x + ((x / step).clamp(-7, 7).round() * step - x).detach()


class TheirLinear(torch.nn.Module):
    """Four bits, so that rounding matters."""

    def __init__(self, layer, by_channel, pact):
        super().__init__()
        self.layer, self.axes = layer, 0 if by_channel else (0, 1)
        self.alpha = torch.tensor(2.0, requires_grad=True) if pact else None
        self.scale = self.count = 0

    def forward(self, x):
        self.top = x.detach().abs().max()
        x = x if self.alpha is None else x.clamp(-self.alpha, self.alpha)
        x, weight = rounded(x, self.scale) if self.count else x, self.layer.weight
        return x @ rounded(weight, weight.abs().amax(self.axes)) + self.layer.bias

    def follow(self):
        past, self.count = 0.9 * self.count, 0.9 * self.count + 1
        self.scale = (past * self.scale + self.top) / self.count
        self.scale = self.scale if self.alpha is None else self.scale.minimum(self.alpha.detach())


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("kind", "pact"), [("abs_max", False), ("channel_wise_abs_max", True)])
def test_training_matches_the_rules_written_in_pytorch(base, kind, pact):
    rule = f"weight_bits: 4, activation_bits: 4, weight_quantize_type: {kind}"
    train(
        *RUN,
        *[PACT] * pact,
        f"Compress.Quantization={{{rule}, skip_tensor_map: {{block_1: [linear2]}}}}",
        "Optimizer={name: SGD, weight_decay: 0, grad_clip: {clip_norm: 0}}",
        *(NO_DROPOUT, "Data.Train.dataset.shuffle=false", "Global.micro_batch_size=1"),
        "Engine.max_steps=3",
    )
    layers = {}
    for ours, theirs in names_in_transformers().items():
        if theirs.endswith(".weight") and ".c_" in theirs and "1.linear2" not in ours:
            path = f"transformer.{theirs.removesuffix('.weight')}"
            layer = TheirLinear(base.get_submodule(path), kind != "abs_max", pact)
            base.set_submodule(path, layer)
            layers[ours.removesuffix(".weight")] = layer
    alphas = {"params": [x.alpha for x in layers.values() if pact], "lr": 3.0}
    optimizer = torch.optim.SGD([{"params": base.requires_grad_().parameters()}, alphas], 3e-3)
    expected = []
    for windows in torch.tensor([*TEXT.encode()]).unfold(0, 33, 32)[:12].split(4):
        logits = base(windows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), windows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for layer in layers.values():
            layer.follow()
        expected.append(loss.item())
    assert column("loss") == pytest.approx(expected, rel=1e-4)
    stored = tensors()
    scales = {name[:-12]: stored[name].item() for name in stored if name.endswith(".input_scale")}
    assert scales == pytest.approx({path: x.scale.item() for path, x in layers.items()}, rel=1e-4)
    for path, layer in layers.items() if pact else ():
        assert 1000 * stored[f"{path}.pact_alpha_thousands"] == pytest.approx(
            layer.alpha.item(), 1e-4
        )
    np.testing.assert_allclose(
        our_logits("out", b"bottles"),
        base(torch.tensor([[*b"bottles"]])).logits[0].detach(),
        atol=1e-3,
    )


def test_scales_survive_a_resume_and_a_conversion_and_are_honoured():
    run = [*INSTRUCT, QUANTIZE, PACT]
    for steps in (1, 2):
        train(*run, f"Engine.max_steps={steps}", out="parts")
    loss = train(*run, "Engine.max_steps=2").losses["eval"]
    assert_same_bits(tensors("parts"), tensors())
    fleetx.convert("out", "copy", "fleetx")
    assert evaluate(*INSTRUCT, "Model.pretrained=copy", out="other")["loss"] == loss

    fleetx.convert("out", "unrounded", "hf", allow_differences=True)
    in_float = evaluate(*INSTRUCT, "Compress.Quantization.enable=false")["loss"]
    assert (
        evaluate(*INSTRUCT, "Model.pretrained=unrounded", out="other")["loss"] == in_float != loss
    )
    with pytest.raises(fleetx.InputError, match="unrounded has no scales"):
        evaluate(*run, "Model.pretrained=unrounded", out="other")


def test_layer_types_and_frozen_embeddings(base):
    options = "{freeze_embedding: true, quantizable_layer_type: [Conv2D, RowParallelLinear]}"
    train("Compress.pretrained=hf", QUANTIZE, f"Compress.Quantization={options}")
    stored = tensors()
    quantized = {name.split(".")[-2] for name in stored if name.endswith("weight_scale")}
    assert quantized == {"out_proj", "linear2"}
    for name, layer in (("word", base.transformer.wte), ("position", base.transformer.wpe)):
        assert np.array_equal(stored[f"gpt.embeddings.{name}_embeddings.weight"], layer.weight)
    assert not any("embeddings.weight/" in name for name in stored)


@pytest.mark.parametrize(
    ("skipped", "message"),
    [
        ("block_2: [linear1]", "block_2 names no block; they are 0 to 1"),
        ("layer_1: [linear1]", "should be a block's name"),
        ("block_1: [linear3]", "should be 'qkv_proj', 'out_proj'"),
    ],
)
def test_a_skipped_layer_must_exist(skipped, message):
    with pytest.raises(fleetx.InputError, match=message):
        train(*RUN, f"Compress.Quantization.skip_tensor_map={{{skipped}}}")
