"""A step's batches, passes and loss, in Paddle."""
