"""A classifier's metrics, and which losses and metrics the configuration chooses."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fleetx.common.errors import InputError, either
from fleetx.config.fields import options
from fleetx.config.model_section import ModelConfig
from fleetx.config.objective_sections import LossConfig, LossName, MetricConfig, MetricName

_REGRESSION = ("MSELoss", "L1Loss", "PearsonAndSpearman")


@dataclass(frozen=True)
class Metric:
    compute: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    headline: str  # the result by which the best checkpoint is chosen

    def of(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a model that always says the same is scored as such
            results = self.compute(outputs, targets)
        is_finite = np.isfinite(outputs).all()  # else argmax would credit the first class
        return {name: float(value) if is_finite else math.nan for name, value in results.items()}


def _accuracy(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    return {"accuracy": (outputs.argmax(1) == targets).mean()}


def _accuracy_and_f1(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import precision_recall_fscore_support  # slow to import

    average = "binary" if outputs.shape[1] == 2 else "macro"
    precision, recall, f1, _ = precision_recall_fscore_support(
        targets.astype(int), outputs.argmax(1), average=average, zero_division=0
    )
    results = _accuracy(outputs, targets) | {"precision": precision, "recall": recall, "f1": f1}
    return results | {"accuracy_and_f1": (results["accuracy"] + f1) / 2}


def _mcc(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import matthews_corrcoef

    return {"mcc": matthews_corrcoef(targets.astype(int), outputs.argmax(1))}


def _correlations(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    from scipy.stats import rankdata

    pearson = np.corrcoef(outputs[:, 0], targets)[0, 1]
    spearman = np.corrcoef(rankdata(outputs[:, 0]), rankdata(targets))[0, 1]
    mean = (pearson + spearman) / 2
    return {"pearson": pearson, "spearman": spearman, "pearson_and_spearman": mean}


METRICS: dict[str, Metric] = {
    "Accuracy": Metric(_accuracy, "accuracy"),
    "AccuracyAndF1": Metric(_accuracy_and_f1, "accuracy_and_f1"),
    "Mcc": Metric(_mcc, "mcc"),
    "PearsonAndSpearman": Metric(_correlations, "pearson_and_spearman"),
}


def asks_for_regression(model: ModelConfig) -> bool:
    """Whether the keys say so, whatever the labels."""
    loss = model.loss and (model.loss.train.name or model.loss.eval.name)
    return model.num_classes == 1 or loss in _REGRESSION


def choose_losses_and_metrics(
    model: ModelConfig, usual_metric: MetricName
) -> tuple[dict[str, LossName], dict[str, str]]:
    """The losses and the metrics for `train` and `eval`. Training may have no metric."""
    loss, metric = model.loss or LossConfig(), model.metric or MetricConfig()
    regresses = model.num_classes == 1
    train = loss.train.name or loss.eval.name or ("MSELoss" if regresses else "CrossEntropyLoss")
    losses: dict[str, LossName] = {"train": train, "eval": loss.eval.name or train}
    usual = "PearsonAndSpearman" if regresses else usual_metric
    metrics = {"eval": metric.eval.name or metric.train.name or usual}
    if metric.train.name:
        metrics["train"] = metric.train.name
    for kind, chosen, names in (
        ("loss", losses, options(LossName)),
        ("metric", metrics, [*METRICS]),
    ):
        fitting = [name for name in names if (name in _REGRESSION) == regresses]
        for split, name in chosen.items():
            if name not in fitting:
                task = "regression" if regresses else "classification"
                raise InputError(
                    f"Model.{kind}.{split}.name is {name}, but {task} takes {either(fitting)}"
                )
    return losses, metrics
