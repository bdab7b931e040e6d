"""`prune`: which sizes a family allows, what matters on the user's data, and the command."""
