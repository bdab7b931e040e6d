"""The costs of the recurrent mixers, against built layers and against formulas."""

import math

import paddle
import pytest

from fleetx.cli.plan import describe_workload
from fleetx.config.loader import load_config_for_any_launch
from fleetx.config.transformer import transformer_spec
from fleetx.distributed.mesh import Layout
from fleetx.models.transformer import Transformer
from fleetx.planner.devices import GPUS
from fleetx.planner.search import estimates, valid_layouts
from tests.helpers import small_config
from tests.models.test_hybrids import CONVOLUTION, DELTA
from tests.planner.test_estimates import one


def qwen(*overrides):
    config = load_config_for_any_launch("qwen3_5_0.8B", list(overrides))
    return describe_workload(config, GPUS["H100"])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("keys", [DELTA, CONVOLUTION])
def test_a_mixer_keeps_what_its_spec_says(keys):
    spec = transformer_spec(small_config(keys))
    layer = Transformer(spec, Layout()).blocks.chunks[0][0].mixer
    x, saved = paddle.randn([1, 2000, spec.hidden_size]), {}
    x.stop_gradient = False

    def count(tensor):
        if tensor is not None:
            saved[tensor.data_ptr()] = 4 * math.prod(tensor.shape)
        return tensor

    with paddle.autograd.saved_tensors_hooks(count, lambda tensor: tensor):
        result = layer(x)
    assert not result.output.stop_gradient
    known = {tensor.data_ptr() for tensor in (x, *layer.parameters())}
    kept = sum(size for address, size in saved.items() if address not in known)
    mixer = spec.block_spec(0).mixer
    assert 2000 * mixer.activations(4, False, False).attention == pytest.approx(kept, rel=0.002)
    assert mixer.state_values(1) == sum(map(math.prod, layer.state_shapes))


def test_only_the_blocks_with_attention_cost_more_in_a_longer_context():
    spec = qwen().spec
    more = spec.flops_per_token(65536) - spec.flops_per_token(4096)
    assert more == pytest.approx(6 * 6 * 8 * 256 * (65536 - 4096))


def test_rollouts_keep_a_state_for_each_completion_and_keys_for_each_token():
    grpo = "Model={objective: grpo, use_recompute: true, grpo: {rewards: [tests.rl.parity]}}"
    keys = [grpo, "Data.Train.dataset={max_seq_len: 100, mask_documents: false}"]

    def cache(new_tokens):
        work = qwen(*keys, f"Generation={{batch_size: 32, max_dec_len: {new_tokens}}}")
        return estimates(work, one("full", micro=1, dp=8))[0].memory["activations"] / (32 * 8)

    of_a_token, state = 6 * 2 * 2 * 256 * 2, 18 * (16 * 128 * 128 + 3 * 6144) * 4
    assert (cache(1100) - cache(100)) / 1000 == pytest.approx(1.25 * of_a_token)
    logits = 12 * 248320
    assert cache(100) == pytest.approx(1.25 * (state + 200 * of_a_token) + logits)


def test_no_planned_layout_divides_a_key_head():
    layouts = valid_layouts(qwen("Model={linear_num_key_heads: 4}"), 8)
    assert set(layouts.mp * layouts.sep) == {1, 2, 4}
