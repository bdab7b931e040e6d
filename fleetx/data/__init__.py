"""Tokenizers, token files and the order of samples. Imports no Paddle."""
