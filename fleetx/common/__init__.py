"""Helpers that every package uses. None imports Paddle."""
