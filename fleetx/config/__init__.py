"""The configuration: its schema, its YAML form and its batch arithmetic. Imports no Paddle."""

from fleetx.config.loader import load_config
from fleetx.config.schema import Config

__all__ = ["Config", "load_config"]
