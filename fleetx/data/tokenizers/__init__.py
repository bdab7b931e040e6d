"""Tokenizers, and how a name or a path leads to one."""
