"""Reducing and sharding gradients, in any framework."""
