"""llama.cpp samples as a GGUF file recommends."""

import numpy as np
import pytest
import torch
import transformers

import fleetx
from tests.checkpoint.test_publishing import base
from tests.extras import test_llama_cpp
from tests.extras.test_llama_cpp import served
from tests.helpers import train

pytestmark = test_llama_cpp.pytestmark


def test_llama_cpp_and_transformers_draw_from_the_same_distribution():
    base()
    keys = "Generation={temperature: 0.4, top_p: 0.8, repetition_penalty: 1.5}"
    # The server shows no probabilities for a byte that is no text, so the model must learn some.
    run = "Engine.max_steps=30", "Optimizer.lr.learning_rate=2e-2"
    train("Model.pretrained=base", "Data.Train.dataset.max_seq_len=16", *run, keys)
    fleetx.convert("out", "model.gguf", "gguf")
    fleetx.convert("out", "hf", "hf")
    ids = [*b"0123456789", *b" green bottles," * 6, *b" "]
    model = transformers.AutoModelForCausalLM.from_pretrained("hf")
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([ids]), **options).scores[0][0].softmax(0).numpy()
    request = {"prompt": ids, "n_predict": 1, "n_probs": 257, "post_sampling_probs": True}
    with served("model.gguf") as post:
        answer = post("completion", request | {"seed": 1})
    settings = answer["generation_settings"]
    assert settings["repeat_last_n"] >= 256 and settings["min_p"] == settings["top_k"] == 0
    found = np.zeros(257)
    for token in answer["completion_probabilities"][0]["top_probs"]:
        found[token["id"]] = token["prob"]
    assert 1 < np.count_nonzero(expected) < 100
    assert found == pytest.approx(expected, abs=1e-3)
