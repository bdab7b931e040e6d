"""The newer families with packed weights, as exported graphs, and behind the server."""

import numpy as np
import paddle
import pytest
import torch

import fleetx
from fleetx.distributed.mesh import Layout
from fleetx.inference.draws import log_softmax
from fleetx.inference.engine import InferenceEngine
from fleetx.nn.embedding import VocabParallelEmbedding
from fleetx.nn.linear import Linear
from tests.families import peer_of
from tests.helpers import our_logits, relative_error, trained_config
from tests.peers import q8_0, their_logits
from tests.serving import serving

# Between them, the first ones have each kind of layer.
QUICK = ["deepseek_v3", "gpt_oss", "qwen2_moe", "olmo3 with biases"]
OTHERS = [
    *("ernie4_5 with biases", "ernie4_5_moe", "granite", "granitemoehybrid", "smollm3"),
    *("granitemoehybrid with experts and no positions", "phi3 with partial longrope"),
    *("gemma3_text scaled", "olmo2", "glm4_moe with groups", "deepseek_v3 with plain queries"),
    *("qwen3_5 with uneven heads", "qwen3_5_moe", "lfm2 with biases", "gemma4_text"),
]
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
PROMPT = "To be"
GREEDY = "Generation={decode_strategy: greedy_search, max_dec_len: 6}"


def config_for(weight_type):
    return trained_config(
        "hf", "Model.tokenizer=bytes", GREEDY, f"Generation.weight_type={weight_type}"
    )


def test_decoding_with_scaled_logits_is_replayed(replays, logged):
    peer_of("granite")
    list(InferenceEngine(config_for("float32"), Layout()).generate([PROMPT]))
    assert replays
    assert "stock ops" not in logged.text


def round_in_place(model, weight_type):
    """The linear layers and the tables of tokens. In int8, also the linear layers' inputs."""

    def rounded(values):
        is_int8 = weight_type == "int8"
        return q8_0(values) if is_int8 else torch.tensor(values).bfloat16().float().numpy()

    def round_input(x, weight):
        return paddle.to_tensor(q8_0(x.numpy(), np.float32).astype(np.float32)), weight

    for layer in model.sublayers():
        if isinstance(layer, VocabParallelEmbedding):
            layer.weight.set_value(np.ascontiguousarray(rounded(layer.weight.numpy())))
        elif isinstance(layer, Linear) and layer.spec.role != "router":
            layer.weight.set_value(np.ascontiguousarray(rounded(layer.weight.numpy().T).T))
            layer.quantizer = round_input if weight_type == "int8" else None


def assert_score(completion, logits_of):
    logits = np.asarray(logits_of([*PROMPT.encode(), *completion.token_ids[:-1]]))
    pairs = zip(logits[len(PROMPT) - 1 :], completion.token_ids, strict=True)
    expected = np.mean([log_softmax(row)[token] for row, token in pairs])
    assert completion.score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("weight_type", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", NAMES)
def test_packed_weights_give_the_rounded_model(name, weight_type):
    peer_of(name)
    plain, packed = (InferenceEngine(config_for(x), Layout()) for x in ("float32", weight_type))
    tokens = np.array([[*b"To be, or"]])
    with paddle.no_grad():
        exact, found = plain.model(tokens).numpy(), packed.model(tokens).numpy()
        round_in_place(plain.model, weight_type)
        expected = plain.model(tokens).numpy()
    assert relative_error(found, expected) < 1e-5 < 1e-3 < relative_error(exact, expected)
    (completion,) = packed.generate([PROMPT])
    assert_score(completion, lambda x: our_logits("hf", x, f"Generation.weight_type={weight_type}"))


@pytest.mark.parametrize("name", NAMES)
def test_an_exported_graph_scores_as_transformers(name):
    peer = peer_of(name)
    fleetx.export(config := config_for("float32"))
    completion, _ = fleetx.infer(config, [PROMPT, "or not to"])
    assert_score(completion, lambda tokens: their_logits(peer, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_server_answers_in_int8_as_generate_does(name):
    peer_of(name)
    prompts = [PROMPT, f"{PROMPT}, or"]  # the second starts from the cache
    keys = "Model={pretrained: hf, tokenizer: bytes}", "Generation.weight_type=int8"
    with serving("-c", "gpt_eval", "-o", *keys) as client:
        replies = [
            client.completions.create(model="any", prompt=x, max_tokens=6, temperature=0)
            for x in prompts
        ]
    expected = fleetx.generate(config_for("int8"), prompts)
    assert [x.choices[0].text for x in replies] == [x.text for x in expected]
