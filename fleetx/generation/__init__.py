"""From a model's logits to sequences. It works on NumPy arrays, and knows no model."""
