"""What the engine asks of the thing it trains."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor, nn

from fleetx.checkpoint.manager import find_checkpoint
from fleetx.checkpoint.source import TensorSource
from fleetx.common.errors import InputError
from fleetx.config.data_section import Split
from fleetx.config.fields import Options, read_options
from fleetx.config.parallel import MODEL_AXES, Degrees
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.distributed.mesh import Layout
from fleetx.spec.model import FrozenSizes, ModelSizes, ModelSpec


@dataclass(frozen=True)
class Losses:
    """A micro-batch's summed loss, and the number of targets in that sum.

    The engine divides by the count over the whole job, so uneven micro-batches and ranks give
    exactly the gradient of one large batch.
    """

    total: Tensor
    count: int
    predictions: Tensor | None = None  # a row of numbers per sample, for `Module.metrics`
    # Sums, reported over the count too.
    terms: Mapping[str, Tensor | float] = field(default_factory=dict)
    # The micro-batch's tokens that needed no computing, and all of them. MFU leaves out that share.
    spared: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if not isinstance(self.total, Tensor):
            raise InputError(f"Losses.total must be a tensor, not {type(self.total).__name__}")
        for name, value in [("total", self.total), *self.terms.items()]:
            if math.prod(shape := getattr(value, "shape", ())) != 1:
                raise InputError(f"Losses: {name} has the shape {list(shape)}; give its sum")


@dataclass(frozen=True)
class Filler:
    """From `prepare`, for a micro-batch that has nothing to teach.

    It counts for nothing, and `batch` runs only to keep this rank in step with the others.
    """

    batch: Any


@dataclass(frozen=True)
class Progress:
    """Where training stands."""

    step: int = 0  # the last that is done
    last_step: int | None = None
    epoch: float = 0
    batch: range = range(0)  # the next step's samples, on all ranks
    iteration: int = 0  # the steps that this batch has had


class Module(ABC):
    """Subclass this and name the class in `Model.module`. Three methods are required."""

    model: nn.Layer  # what `build_model` returned
    precision: PrecisionPolicy  # that the ranks have settled on
    splits_model: bool | tuple[str, ...] = False  # its axes among mp, pp and sep; True for all
    follows_split = False  # True spares it the check that `build_data` heeds dataset.split
    is_small_copy = False  # true under `verify`
    best_metric: str | None = None  # its highest marks the best checkpoint; else the lowest loss
    reports_loss = True  # False if its value says nothing; validation then only calls `score`
    iterations = 1  # the steps in a row that each batch gets
    progress = Progress()
    generated_tokens = 0  # by `prepare` for this step on all ranks, for the speed in the log

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.reported: dict[str, list[float]] = defaultdict(list)  # until the engine takes them

    @classmethod
    def model_spec(cls, config: Config) -> ModelSpec | None:
        """With a spec, a module gets `plan`, the memory check and `micro_batch_size: auto`."""
        return None

    @classmethod
    def model_axes(cls) -> tuple[str, ...]:
        return MODEL_AXES if cls.splits_model is True else cls.splits_model or ()

    @classmethod
    def with_model_sizes(cls, config: Config) -> Config:
        """For `plan`: fills in sizes that are not in the file, such as pretrained weights'."""
        return config

    @classmethod
    def small_copy(cls, config: Config, folder: Path) -> Config:
        """For `verify`: shrinks the model. It may write files for the copy into `folder`."""
        if config.model.pretrained:
            return config
        sizes = cls.model_spec(config) or ModelSizes.of(config.model)
        keys = sizes.shrunk(Degrees.of(config).chunks).size_keys()
        return config.replace(model=config.model.replace(**keys))

    def read_options(self, kind: type[Options]) -> Options:
        """`Model.options` as the dataclass `kind`. Raises InputError for a key that it lacks."""
        return read_options(self.config.model.options, kind)

    @abstractmethod
    def build_model(self) -> nn.Layer: ...

    @abstractmethod
    def build_data(self, split: Split) -> Samples | None:
        """The samples of `train`, `eval` or `test`; None where there are none."""

    @abstractmethod
    def step(self, batch: Any) -> Losses:
        """The forward pass, for training and for evaluation."""

    def step_chunk(self, batch: Any, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        """In a pipeline, one chunk of `step`. The first gets None, and the last returns Losses."""
        raise InputError(f"{type(self).__name__} needs a step_chunk method to run in a pipeline")

    def prepare(self, batches: list[Any]) -> list[Any]:
        """Runs without gradients before a step's passes, which get these micro-batches instead."""
        return batches

    @property
    def prepares_batches(self) -> bool:
        return type(self).prepare is not Module.prepare

    def report(self, **values: Iterable[float]) -> None:
        """For `prepare`: the next report has the mean of each, over all ranks and steps."""
        for name, own in values.items():
            self.reported[name] += map(float, own)

    def score(
        self, split: Split, folder: Callable[[], Path], on_progress: Callable[[float], None]
    ) -> dict[str, float | None]:
        """More results of an evaluation. All ranks call this, and rank 0 may write in `folder`."""
        return {}

    def scoring(self) -> dict[str, Any]:
        """JSON values that decide `best_metric`. Validations compete only if these are equal."""
        return {}

    def metrics(self, split: Split, predictions: np.ndarray) -> dict[str, float]:
        """From all ranks' predictions, in order: of a split, or since the last report."""
        return {}

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        """What an evaluation reports, given its mean `loss` and the means of the terms."""
        return scores

    def write_predictions(self, folder: Path, predictions: np.ndarray) -> Path | None:
        """Is given those of the test pass, on rank 0. Returns the file that it wrote."""
        return None

    def use_initial_weights(  # noqa: B027
        self,
        data: Mapping[Split, Samples],
        predict: Callable[[Samples], np.ndarray],
        resumed: Path | None,
    ) -> None:
        """Runs once before training. `predict` gives an epoch's predictions by the initial weights.

        `resumed` is the checkpoint to resume, which holds the `assets`.
        """

    def sample(self) -> list[tuple[str, str]]:
        """For `Engine.sample_prompts`: each of them with the model's text. All ranks call this."""
        return []

    def use_loads(self, loads: Mapping[str, Tensor], applied: Tensor) -> None:  # noqa: B027
        """Runs after each step, with what each layer counted in this rank's share of the batch."""

    def after_update(self, applied: Tensor) -> None:  # noqa: B027
        """Runs after each step, and once before the first, when `applied` is false."""

    def identity(self) -> dict[str, Any]:
        """JSON values that a resumed run must share with the stored one."""
        return {}

    def describe(self) -> dict[str, str]:
        """Rows for the table of settings."""
        return {}

    def teacher_sizes(self) -> FrozenSizes | None:
        """Of `Model.teacher`, for the memory check."""
        return None

    def flops_per_token(self) -> float | None:
        """The cost of forward and backward, for TFLOP/s in the log. None leaves it to the spec."""
        return None

    def initial_weights(self) -> TensorSource | None:
        """What a new run starts from, if not from random values."""
        if not (location := self.config.model.pretrained):
            return None
        checkpoint = find_checkpoint(Path(location).expanduser(), self.layout.control, False)
        if checkpoint is None:
            raise InputError(f"Model.pretrained: {location} holds no checkpoint")
        return checkpoint

    def assets(self) -> Mapping[str, str | bytes]:
        """Names and contents of files to put in each checkpoint."""
        return {}
