"""What passes found besides the loss. Each rank keeps its own until they are reported."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.config.data_section import Split
from fleetx.engine.module import Losses, Module
from fleetx.engine.reporting.records import OWN_FIELDS


def module_metrics(module: Module, split: Split, predictions: np.ndarray) -> dict[str, float]:
    """As Python's own numbers, which JSON takes."""
    metrics = module.metrics(split, predictions)
    return {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}


def merged(parts: list[dict[str, Any]]) -> tuple[dict[str, float], list[Any]]:
    """Of all ranks: each term's mean, and the predictions in the order of the samples."""
    totals: dict[str, Any] = {}
    for name, *pair in (term for part in parts for term in part["terms"]):
        totals[name] = totals.get(name, 0) + np.array(pair)
    means = {name: float(total / count) for name, (total, count) in totals.items() if count}
    ordered = sorted((item for part in parts for item in part["rows"]), key=lambda x: x[0])
    return means, [row for _, rows in ordered for row in rows]


class Findings:
    def __init__(self) -> None:
        # Of each micro-batch: its first sample, its rows, and whether they count.
        self._predictions: list[tuple[int, Tensor, Tensor | bool]] = []
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor | int] = {}

    def add_terms(self, losses: Losses) -> None:
        for name, value in losses.terms.items():
            if name in OWN_FIELDS:
                raise InputError(f"a module's term cannot be called {name}, as the engine's is")
            value = value if isinstance(value, Tensor) else paddle.full([], float(value), "float64")
            self._add(name, value.detach().astype("float64").reshape([]), losses.count)

    def add_predictions(self, first_sample: int, rows: Tensor) -> None:
        self._predictions.append((first_sample, rows.detach(), True))

    def void_unless(self, valid: Tensor) -> None:
        """The scalar `valid` is not read here, which would make the host wait for a GPU."""
        self._predictions = [(first, rows, valid) for first, rows, _ in self._predictions]
        for name, total in self._sums.items():
            self._sums[name] = paddle.where(valid, total, paddle.zeros_like(total))
            self._counts[name] = valid.astype("int64") * self._counts[name]

    def absorb(self, other: "Findings") -> None:
        self._predictions += other._predictions
        for name, total in other._sums.items():
            self._add(name, total, other._counts[name])

    def own_part(self) -> dict[str, Any]:
        """As JSON values, for `merged`."""
        return {
            "terms": [(name, x.item(), int(self._counts[name])) for name, x in self._sums.items()],
            "rows": [(first, rows.tolist()) for first, rows, valid in self._predictions if valid],
        }

    def _add(self, name: str, total: Tensor, count: Tensor | int) -> None:
        self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._counts[name] = self._counts.get(name, 0) + count
