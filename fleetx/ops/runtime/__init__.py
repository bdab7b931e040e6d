"""Builds, loads and calls the CPU's kernels, and replays recorded calls without Python."""
