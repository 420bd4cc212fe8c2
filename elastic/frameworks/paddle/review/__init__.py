"""Paddle's side of `elastic.runtime.review`."""
