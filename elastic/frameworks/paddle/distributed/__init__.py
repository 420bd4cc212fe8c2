"""Paddle's tensors and communication libraries, as our collectives use them."""
