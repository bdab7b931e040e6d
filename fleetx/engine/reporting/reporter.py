"""Sends records to all their destinations."""

from functools import partial

from fleetx.common.console import ON_A_TERMINAL, log
from fleetx.common.files import sync
from fleetx.config import Config
from fleetx.engine.output import METRICS, OutputFolder
from fleetx.engine.reporting.dashboards import Dashboards
from fleetx.engine.reporting.lines import full_line, short_line
from fleetx.engine.reporting.records import MetricsFile, Record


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
        self._dashboards = Dashboards(
            config, folder, partial(self.metrics.outline, size), step >= 0
        )

    def report(self, record: Record) -> None:
        self._folder.require_own()
        of = "" if self._last_step is None else f"/{self._last_step}"
        title = f"[{record['split']}] step {record['step']}{of}"
        log.info(full_line(title, record), extra={ON_A_TERMINAL: short_line(title, record)})
        self.metrics.append(record)
        self.latest[record["split"]] = record
        self._dashboards.show(record)

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the reports of its steps."""
        sync(self.metrics.path)

    def close(self) -> None:
        self._dashboards.close()
