"""The training loop and all around it. It knows modules, and no model."""
