"""Scores stored weights: on plain text, on LAMBADA, or on an objective's own rows."""
