"""A model in int4 against transformers on the same values."""

import pytest
import torch

from tests.helpers import our_logits, relative_error
from tests.peers import q8_0, random_model, stored_as, their_logits

TOKENS = b"To be, or not to be"


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_blocks_are_in_4_bits_and_the_tables_in_8(is_tied):
    def round_input(_, inputs):
        return torch.from_numpy(q8_0(inputs[0].numpy(), "float32"))

    peer = random_model("llama", tie_word_embeddings=is_tied)
    exact = their_logits(peer, TOKENS)
    for name, weight in peer.named_parameters():
        if weight.ndim == 2:
            weight_type = "int4" if ".layers." in name else "int8"
            weight.data[:] = torch.from_numpy(stored_as(weight.data.numpy(), weight_type))
    for layer in peer.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(round_input)
    expected = their_logits(peer, TOKENS)
    found = our_logits("hf", TOKENS, "Generation.weight_type=int4")
    assert relative_error(found, expected) < 1e-5 < 1e-2 < relative_error(exact, expected)
