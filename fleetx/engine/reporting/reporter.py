"""Sends records to all their destinations."""

from functools import partial

from fleetx.common.console import log
from fleetx.common.files import sync
from fleetx.config import Config
from fleetx.engine.output import METRICS, OutputFolder
from fleetx.engine.reporting.dashboards import Dashboards
from fleetx.engine.reporting.records import ENGINE_FIELDS, MetricsFile, Record, metrics_of


class Reporter:
    """For rank 0. It first forgets what was reported after `step`, where the run resumes."""

    def __init__(
        self,
        config: Config,
        folder: OutputFolder,
        step: int,
        scores_again: bool,
        last_step: int | None,
    ) -> None:
        self._folder, self._last_step = folder, last_step
        self.metrics = MetricsFile(folder.path / METRICS)
        size = self.metrics.rewind(step, scores_again)
        self.latest = self.metrics.latest()
        self._dashboards = Dashboards(config, folder, partial(self.metrics.outline, size))

    def report(self, record: Record) -> None:
        self._folder.require_own()
        known = {key: value for key, value in record.items() if value is not None}
        fields = [text.format(known[key]) for key, text in ENGINE_FIELDS.items() if key in known]
        at = len({"epoch", "loss"} & known.keys())
        fields[at:at] = [f"{name}: {value:.4f}" for name, value in metrics_of(record).items()]
        of = "" if self._last_step is None else f"/{self._last_step}"
        log.info(
            f"[{record['split']}] step {record['step']}{of}, {', '.join(fields) or 'no labels'}"
        )
        self.metrics.append(record)
        self.latest[record["split"]] = record
        self._dashboards.show(record)

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the reports of its steps."""
        sync(self.metrics.path)

    def close(self) -> None:
        self._dashboards.close()
