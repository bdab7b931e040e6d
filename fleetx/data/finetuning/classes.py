"""Moved to labelled.py."""

from fleetx.data.finetuning.labelled import LabelledData

__all__ = ["LabelledData"]
