"""Writes a static graph of stock ops, with its weights, the tokenizer and the description."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

from fleetx.checkpoint.pretrained import finite
from fleetx.checkpoint.publishing.card import card_of, write_card
from fleetx.checkpoint.publishing.privacy import remove_private
from fleetx.checkpoint.publishing.tracing import traced
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import FileEntry, describe_file, sync, with_checksum
from fleetx.common.locks import scratch_folder
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import TOKENIZER_FILES
from fleetx.distributed.device import choose_device
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.inference.cache.dense import GraphCache
from fleetx.inference.export.description import (
    FILE_NAME,
    GRAPH_FILES,
    STEM,
    Description,
    exported_files,
)
from fleetx.inference.loading import load_transformer
from fleetx.models.setup import ModelSetup
from fleetx.models.transformer import Transformer
from fleetx.nn.context import mixers_of, recurrent_mixers_of
from fleetx.nn.quantization import store_as_int8


def export_model(folder: Path, setup: ModelSetup) -> None:
    """Replaces an earlier export, and leaves the folder's other files."""
    assert setup.pretrained and setup.tokenizer
    stored, tokenizer = finite(setup.pretrained), setup.tokenizer
    log.info(f"exporting {stored.weights.location}")
    earlier, assets = exported_files(folder), tokenizer.files()
    # A tokenizer's file that this export lacks would still be loaded with it.
    names = (FILE_NAME, *GRAPH_FILES, *TOKENIZER_FILES)
    if taken := [name for name in names if name not in earlier and (folder / name).exists()]:
        raise InputError(
            f"{folder / taken[0]} exists, and export did not write it; choose another "
            "Inference.model_dir"
        )
    public = traced(replace(stored, towers=None))
    card = card_of(folder.resolve().name, public, tokenizer, "fleetx")
    choose_device("cpu")  # a graph that was traced on a GPU would have copies to that GPU in it
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder, ".exporting-") as scratch:
        model = load_transformer(replace(setup, pretrained=stored), Layout(), WeightTypes())
        store_as_int8(model)
        _save_graph(model, scratch / STEM)
        for file, content in assets.items():
            (scratch / file).write_bytes(content)
        remove_private(scratch)
        files = {file: describe_file(scratch / file) for file in (*GRAPH_FILES, *assets)}
        description = _describe(setup, stored, model, files)
        (scratch / FILE_NAME).write_text(with_checksum(description.model_dump()))
        for stale in earlier & set(TOKENIZER_FILES) - set(files):
            (folder / stale).unlink(missing_ok=True)
        # The description goes first. If this is cut short, its checksums tell.
        for file in (FILE_NAME, *files):
            sync(scratch / file)
            (scratch / file).replace(folder / file)
    write_card(folder, card)


def _describe(
    setup: ModelSetup, stored: Pretrained, model: Transformer, files: dict[str, FileEntry]
) -> Description:
    config, keys, spec = setup.config, setup.config.model, stored.spec
    classes, positions = keys.num_classes or 0, setup.spec.context_length
    return Description(
        kind="classifier" if classes else "language_model",
        states=[list(mixer.state_shape) for mixer in mixers_of(model)],
        recurrent_states=_recurrent_shapes(model),
        max_length=spec.sample_length(stored.max_length) if classes else positions,
        border=scaling.border if (scaling := model.spec.rope_scaling) else None,
        labels=keys.labels or [str(number) for number in range(classes) if classes > 1],
        lead_in=bool(classes and keys.lead_in),
        quantized=config.quantization is not None,
        byte_tokenizer=isinstance(setup.tokenizer, ByteTokenizer),
        files=files,
    )


def _recurrent_shapes(model: Transformer) -> list[list[int]]:
    return [list(shape) for mixer in recurrent_mixers_of(model) for shape in mixer.state_shapes]


def _save_graph(model: Transformer, stem: Path) -> None:
    """For any batch and length."""
    tokens = [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")]
    shapes = [mixer.state_shape for mixer in mixers_of(model)]
    states = [
        InputSpec([parts, None, heads, None, size], "float32", f"past_{number}")
        for number, (heads, parts, size) in enumerate(shapes)
    ]
    states += [
        InputSpec([None, *shape], "float32", f"state_{number}")
        for number, shape in enumerate(_recurrent_shapes(model))
    ]
    # Only Paddle's own attribute look-up turns a parameter into a value of the graph.
    for layer in model.sublayers():
        for name, _ in layer.named_parameters(include_sublayers=False):
            vars(layer).pop(name, None)
    graph = _Graph(model)
    graph.eval()
    paddle.jit.save(
        graph, str(stem), input_spec=[*tokens, [] if model.spec.num_classes else states]
    )


class _Graph(nn.Layer):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    # No branch depends on a tensor, so Paddle need not rewrite the code.
    @paddle.jit.not_to_static
    def forward(self, tokens: Tensor, mask: Tensor, states: list[Tensor]) -> list[Tensor]:
        """The logits at each row's last real token, and a language model's next states."""
        given, pasts, carried = iter(states), {}, dict[str, Sequence[Tensor]]()
        if states:
            pasts = {mixer.layer_name: next(given) for mixer in mixers_of(self.model)}
            carried = {
                mixer.layer_name: [next(given) for _ in mixer.state_shapes]
                for mixer in recurrent_mixers_of(self.model)
            }
        cache = GraphCache(tokens, mask, pasts, carried)
        hidden = self.model(tokens, cache)
        last = paddle.stack([paddle.arange(paddle.shape(hidden)[0]), cache.counts.argmax(1)], 1)
        logits = self.model.own_logits(paddle.gather_nd(hidden, last))
        return [logits, *cache.states.values(), *chain(*cache.carried.values())]
