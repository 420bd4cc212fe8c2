"""What lets a job with `torch.compile` restart quickly, and grow."""
