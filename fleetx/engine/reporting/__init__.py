"""Each report goes to the log, metrics.jsonl, VisualDL and curves.png."""

from fleetx.engine.reporting.reporter import Reporter

__all__ = ["Reporter"]
