"""Which shard of each tensor a rank holds, its placement on the mesh, and its initial values."""
