"""A script's `DataLoader`: given to `job.steps`, or drawn from by the script itself."""
