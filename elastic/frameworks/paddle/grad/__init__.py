"""Paddle's side of `elastic.runtime.grad`."""
