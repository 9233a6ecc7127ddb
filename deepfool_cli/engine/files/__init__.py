"""From a perturbation to a file, and what the model sees of that file."""
