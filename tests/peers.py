"""A small random GPT-2 in transformers, to compare with."""

import torch
import transformers

from fleetx.checkpoint.formats.huggingface import their_names
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.distributed.control.plane import ControlPlane

END = 256


def names_in_transformers(location="hf"):
    """For each of our tensors."""
    return their_names(open_pretrained(location, ControlPlane()).spec)


def random_gpt2(folder="hf", seed=0, **sizes):
    """Its biases and norms matter, and with `vocab_size` 257 it fits the byte tokenizer."""
    torch.manual_seed(seed)
    shape = {"vocab_size": 257, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 4} | sizes
    config = transformers.GPT2Config(**shape, bos_token_id=END, eos_token_id=END)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0]
