"""Moved to sft.py."""

from fleetx.data.finetuning.sft import ChatData

__all__ = ["ChatData"]
