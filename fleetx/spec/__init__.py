"""Describes a model once, without Paddle: its tensors, its cost, and the layouts that it allows.

The layers are built from this description. The planner, `verify`, LoRA, quantization and the
weight formats read it too.
"""
