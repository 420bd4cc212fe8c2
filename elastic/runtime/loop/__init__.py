"""The loops of `job.steps` and `job.epochs`, as a script sees them."""
