"""Running a model: logits, and gradients that see past what would hide them."""
