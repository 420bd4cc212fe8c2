"""`elastic-ckpt`."""
