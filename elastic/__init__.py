"""A launcher for distributed training on machines that come and go."""
