"""Estimates each layout's memory and time from a model's spec. Imports no Paddle."""
