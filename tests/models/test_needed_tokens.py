"""What gets no loss is not computed, and the rest does not notice."""

import numpy as np
import paddle
import pytest

from fleetx.ops.runtime import native, randomness
from tests.helpers import relative_error
from tests.models.test_transformer import build

DROPOUT = "Model.hidden_dropout_prob=0.3"
LORA = "Model.lora={rank: 3, dropout: 0.3}"
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 12))
LABELS = np.where(np.arange(24).reshape(2, 12) % 5 == 3, TOKENS[::-1], -1)


def one_pass(model, labels, needed):
    """The last hidden states, and the gradients."""
    with randomness.at(randomness.Place(1, 0)):
        hidden = model(TOKENS, needed=needed)
    model.cross_entropy(hidden, labels).backward()
    gradients = [p.grad.numpy() for p in model.parameters() if not p.stop_gradient]
    model.clear_gradients(set_to_zero=False)
    return hidden.numpy(), gradients


def model_with(*overrides):
    model = build(*overrides)[0].model
    paddle.seed(0)
    for parameter in model.parameters():  # LoRA's second factors start at zero
        parameter.set_value(parameter + 0.05 * paddle.randn(parameter.shape))
    model.train()
    return model


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    "keys", [[], [LORA], [LORA, "Model={use_recompute: true, recompute_granularity: full}"]]
)
def test_the_needed_tokens_get_the_same_states_and_gradients_under_dropout(keys):
    model, needed = model_with(DROPOUT, *keys), LABELS >= 0
    whole, expected = one_pass(model, LABELS, None)
    some, found = one_pass(model, LABELS, needed)
    assert relative_error(some[needed], whole[needed]) < 1e-6
    assert not some[~needed].any()
    assert max(map(relative_error, found, expected)) < 1e-5


def test_a_pass_that_needs_no_token_has_gradients_of_zero():
    _, gradients = one_pass(model_with(), np.full_like(LABELS, -1), np.zeros_like(LABELS, bool))
    assert gradients
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "key", ["Model.moe_configs={num_experts: 4, top_k: 2}", "Compress.Quantization.enable=true"]
)
def test_layers_that_measure_their_tokens_get_all(key):
    model = model_with(key)
    assert np.array_equal(*(one_pass(model, LABELS, x)[0] for x in (None, LABELS >= 0)))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("target", ["qkv_proj", "out_proj", "linear1", "linear2"])
def test_backward_ends_at_the_first_adapter(target, recompute, monkeypatch):
    lora = f"Model.lora={{rank: 3, targets: [{target}]}}"
    model = model_with(lora, f"Model={{use_recompute: {recompute}, recompute_granularity: full}}")
    loss = model.cross_entropy(model(TOKENS, needed=LABELS >= 0), LABELS)
    given, call = [], native.call
    monkeypatch.setattr(native, "call", lambda *x: (given.extend(x), call(*x))[1])
    loss.backward()
    read = {x.data_ptr() for x in given if isinstance(x, paddle.Tensor)}
    mixer, mlp = (first := model.blocks.chunks[0][0]).mixer, first.mlp
    layers = [mixer.qkv_proj.parts[0], mixer.out_proj, mlp.up, mlp.down]
    adapted = [layer.lora is not None for layer in layers].index(True)
    assert [x.weight.data_ptr() in read for x in layers] == [n > adapted for n in range(4)]
