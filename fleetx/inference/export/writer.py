"""Writes the graph, its weights, the tokenizer and the description."""

from dataclasses import replace
from pathlib import Path

from fleetx.checkpoint.finite import finite
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import FileEntry, describe_file, sync
from fleetx.common.locks import scratch_folder
from fleetx.common.versioned import with_checksum
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import TOKENIZER_FILES
from fleetx.distributed.device import choose_device
from fleetx.distributed.mesh import Layout
from fleetx.inference.export.description import (
    FILE_NAME,
    GRAPH_FILES,
    STEM,
    Description,
    exported_files,
)
from fleetx.inference.export.tracing import save_graph
from fleetx.inference.loading import load_transformer
from fleetx.models.setup import ModelSetup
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
    choose_device("cpu")  # a graph that was traced on a GPU would have copies to that GPU in it
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder, ".exporting-") as scratch:
        model = load_transformer(replace(setup, pretrained=stored), Layout())
        store_as_int8(model)
        save_graph(model, scratch / STEM)
        for file, content in assets.items():
            (scratch / file).write_bytes(content)
        files = {file: describe_file(scratch / file) for file in (*GRAPH_FILES, *assets)}
        description = _describe(setup, stored, tokenizer, files)
        (scratch / FILE_NAME).write_text(with_checksum(description.model_dump()))
        for stale in earlier & set(TOKENIZER_FILES) - set(files):
            (folder / stale).unlink(missing_ok=True)
        # The description goes first. If this is cut short, its checksums tell.
        for file in (FILE_NAME, *files):
            sync(scratch / file)
            (scratch / file).replace(folder / file)


def _describe(
    setup: ModelSetup, stored: Pretrained, tokenizer: Tokenizer, files: dict[str, FileEntry]
) -> Description:
    config, spec = setup.config, stored.spec
    model = config.model
    classes, positions = model.num_classes or 0, setup.spec.context_length
    return Description(
        kind="classifier" if classes else "language_model",
        layers=model.num_layers,
        heads=spec.key_value_heads,
        head_size=spec.head_size,
        max_length=spec.sample_length(stored.max_length) if classes else positions,
        labels=model.labels or [str(number) for number in range(classes) if classes > 1],
        lead_in=bool(classes and model.lead_in),
        quantized=config.quantization is not None,
        byte_tokenizer=isinstance(tokenizer, ByteTokenizer),
        files=files,
    )
