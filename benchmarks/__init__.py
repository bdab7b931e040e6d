"""Timings of fleetx beside its peers. `python -m benchmarks` runs them."""
