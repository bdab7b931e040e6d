"""Static graphs: writing one, and running it without the model's code."""
