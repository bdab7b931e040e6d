"""Moved to loading.py."""

from fleetx.data.tokenizers.loading import with_named_template

__all__ = ["with_named_template"]
