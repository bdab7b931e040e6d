"""Who holds what in a parallel layout, and the collectives that keep the pieces one model."""
