"""A nested state as a flat table of tensors and values."""
