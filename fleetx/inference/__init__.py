"""Scoring and generation: the engine, its KV cache, the searches, and exported models."""
