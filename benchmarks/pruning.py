"""The perplexity after cutting each MLP by `prune`'s ranking, by magnitude and at random.

`python -m benchmarks.pruning wiki.valid.tokens wiki.test.tokens` ranks on the first text, and
scores the second in windows that do not overlap.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import fleetx
from benchmarks.report import print_table
from fleetx.checkpoint import conversion
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.checkpoint.pruned import Ranking, by_magnitude, pruned
from fleetx.distributed.control.plane import ControlPlane
from fleetx.spec.pruning import narrowed


def write_models(given: argparse.Namespace, folder: Path) -> dict[str, Path]:
    original, size = open_pretrained(given.model, ControlPlane()), given.ffn_hidden_size
    spec = original.spec
    smaller = narrowed(spec, size, spec.key_value_heads, spec.hidden_size)
    others = {
        "L1 norm": by_magnitude(original, 1),
        "L2 norm": by_magnitude(original, 2),
        "random": Ranking(lambda _, n: np.random.default_rng(n).random(spec.ffn_hidden_size)),
    }
    paths = {name: folder / name for name in ("activations", *others)}
    fleetx.prune(
        given.model, paths["activations"], given.ranked, ffn_hidden_size=size, samples=given.samples
    )
    for name, ranking in others.items():
        conversion.save(pruned(original, smaller, ranking), paths[name])
    return paths


def perplexity(model: str | Path, text: Path, window: int) -> float:
    keys = {
        "Model": {"pretrained": str(model)},
        "Engine": {"save_load": {"output_dir": str(text.with_name("results"))}},
        "Offline_Eval": {"max_seq_len": window, "overlapping_eval": window},
    }
    return fleetx.evaluate(keys, text)["ppl"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranked", type=Path)
    parser.add_argument("scored", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ffn-hidden-size", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=1000, help="of 512 tokens, to rank on")
    parser.add_argument("--characters", type=int, help="score only so many (default: all)")
    parser.add_argument("--window", type=int, default=512)
    given = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        (text := Path(name, "scored.txt")).write_text(given.scored.read_text()[: given.characters])
        models = {"not pruned": given.model} | write_models(given, Path(name))
        rows = [[x, f"{perplexity(model, text, given.window):.2f}"] for x, model in models.items()]
    print_table(["Ranking", "Perplexity"], rows)


if __name__ == "__main__":
    main()
