"""Comparing a sharded model with the unsharded one, before it trains on an untested plan."""
