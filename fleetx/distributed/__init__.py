"""The mesh of ranks, each parameter's placement on it, and the communication that follows."""
