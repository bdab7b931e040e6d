"""Labelled texts and instructions: reading, packing, metrics and predictions."""
