"""A random student with a teacher of another family and size, and their loss in PyTorch."""

from pathlib import Path

import torch.nn.functional as F

from tests.chats import prepare_chats
from tests.finetuning import BASE

DISTILL = [*BASE, "Model={objective: distill, teacher: {pretrained: teacher}}"]
ON_CHATS = "Data.Train.dataset={name: InstructionDataset, input_dir: chats.jsonl, pack: false}"
ON_TEXT = "Data.Train.dataset={name: GPTDataset, max_seq_len: 16}"
ON_POLICY = ["Model.distill={on_policy: 0.5, divergence: reverse}", "Generation.max_dec_len=5"]


def prepare_models(student="llama", teacher="qwen3", folder="teacher", its=(), **options):
    """Returns those in the folders `hf` and `teacher`."""
    larger = {"hidden_size": 32, "num_hidden_layers": 3, "intermediate_size": 64} | dict(its)
    theirs = prepare_chats(teacher, **larger)
    Path("hf").rename(folder)
    return prepare_chats(student, **options), theirs


def their_terms(logits, teachers, labels, temperature=1, reverse=False):
    """Each row's divergence over the tokens that both have, and its cross entropy."""
    shared = min(logits.shape[1], teachers.shape[1])
    q, p = ((x[:, :shared] / temperature).log_softmax(1) for x in (logits, teachers.detach()))
    each = F.kl_div(*((p, q) if reverse else (q, p)), reduction="none", log_target=True)
    return each.sum(1) * temperature**2, F.cross_entropy(logits, labels, reduction="none")
