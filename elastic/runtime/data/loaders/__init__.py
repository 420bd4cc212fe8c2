"""A script's `DataLoader`: given to `job.steps`, or iterated by the script."""
