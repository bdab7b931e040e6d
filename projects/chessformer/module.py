"""What fleetx trains: `Model.module: projects.chessformer.module.ChessModule`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

import fleetx
from projects.chessformer.data import Positions, load_rows
from projects.chessformer.make_data import cached_data
from projects.chessformer.model import ChessFormer
from projects.chessformer.moves import MOVES
from projects.chessformer.spec import TOKENS, ChessSpec


@dataclass(frozen=True)
class Options:
    """The keys of `Model.options`."""

    value_ratio: float = 4.0
    invalid_pen_ratio: float = 0.1
    made_positions: int = 40_000  # for Stockfish to label, if no data is named


class ChessModule(fleetx.Module):
    best_metric = "move_accuracy"
    splits_model = ("mp", "pp")

    @classmethod
    def model_spec(cls, config: fleetx.Config) -> ChessSpec:
        return ChessSpec.of(config.model)

    @cached_property
    def options(self) -> Options:
        return self.read_options(Options)

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """By source, so that splits of one source name its bad rows once."""
        return {}

    def build_model(self) -> ChessFormer:
        model = self.config.model
        if model.hidden_size % model.num_attention_heads:
            raise fleetx.InputError("Model.num_attention_heads does not divide Model.hidden_size")
        return ChessFormer(self.model_spec(self.config), self.layout)

    def identity(self) -> dict[str, int]:
        model = self.config.model
        return {
            "Model.num_layers": model.num_layers,
            "Model.hidden_size": model.hidden_size,
            "Model.ffn_hidden_size": model.inner_size,
            "Model.num_attention_heads": model.num_attention_heads,
        }

    def describe(self) -> dict[str, str]:
        sizes = "{} blocks, width {}, feed-forward {}, {} heads".format(*self.identity().values())
        return {"model": f"ChessFormer, {sizes}"}

    def build_data(self, split: str) -> Positions | None:
        """A split takes consecutive rows, so that the positions of a game stay together."""
        if not self.config.data.has_part(split):
            return None
        dataset, made = self.config.data.section(split).dataset, self.options.made_positions
        if any(source.weight != 1 for source in dataset.input_dir or []):
            raise fleetx.InputError("ChessFormer takes each row once, so input_dir has no weights")
        source = ", ".join(map(str, dataset.paths)) or "Stockfish's games, engine-labelled"
        if source not in self._rows:
            self._rows[source] = load_rows(dataset.paths or [cached_data(made)])
        rows = self._rows[source]
        rows = rows[self.config.data.part(split, len(rows))]
        if not len(rows):
            raise fleetx.InputError(f"the {split} split of {source} is empty; change dataset.split")
        shuffles = split == "train" and dataset.shuffle
        samples = Positions(rows, source, self.config.global_.seed if shuffles else None)
        samples.tokens_per_sample = TOKENS
        return samples

    def step(self, batch: np.ndarray) -> fleetx.Losses:
        return self.step_chunk(batch, 0, None)  # without a pipeline there is one chunk

    def step_chunk(
        self, batch: np.ndarray, chunk: int, hidden: Tensor | None
    ) -> Tensor | fleetx.Losses:
        hidden = self.model.embed(batch["board"], batch["facts"]) if chunk == 0 else hidden
        hidden = self.model.blocks(hidden, chunk)
        if not self.layout.is_last_chunk(chunk):
            return hidden
        return self._losses(batch, *self.model.head(hidden, batch["facts"]))

    def _losses(self, batch: np.ndarray, logits: Tensor, values: Tensor) -> fleetx.Losses:
        best = paddle.to_tensor(batch["best_move"].astype(np.int64))
        legal = paddle.to_tensor(
            np.unpackbits(batch["legal"], axis=1, count=len(MOVES)).astype(np.float32)
        )
        move_loss = F.cross_entropy(logits, best, reduction="sum")
        value_loss = (values - paddle.to_tensor(batch["score"].copy())).square().sum()
        invalid_loss = (F.softmax(logits) * (1 - legal)).sum(1).sum()
        total = move_loss + self.options.value_ratio * value_loss
        total += self.options.invalid_pen_ratio * invalid_loss

        chosen = logits.argmax(1, keepdim=True)
        terms = {
            "move_loss": move_loss,
            "value_loss": value_loss,
            "invalid_loss": invalid_loss,
            "move_accuracy": (chosen[:, 0] == best).sum(),
            "legal_rate": legal.take_along_axis(chosen, 1).sum(),
            **{name: len(batch) * value for name, value in self._embedding_norms().items()},
        }
        if not self.model.training:
            terms["random_accuracy"] = (1 / legal.sum(1)).sum()
        return fleetx.Losses(total, len(batch), terms=terms)

    @paddle.no_grad()
    def _embedding_norms(self) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for name, table in (("piece", self.model.pieces), ("square", self.model.squares)):
            norms = table(np.arange(table.spec.shape[0])).astype("float32").norm(axis=1)
            spread = (norms - norms.mean()).norm() * (len(norms) - 1) ** -0.5  # `std` would warn
            values |= {f"{name}_norm_mean": norms.mean(), f"{name}_norm_std": spread}
        return values
