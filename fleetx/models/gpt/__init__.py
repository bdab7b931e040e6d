"""GPT-2. Tensors are named as in PaddleFleetX."""

from fleetx.models.gpt.model import GPT

__all__ = ["GPT"]
