"""The time to save, load and reshard a checkpoint."""
