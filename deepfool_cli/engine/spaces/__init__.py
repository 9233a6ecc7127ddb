"""Where a perturbation lives, and how it becomes a file and a distance."""
