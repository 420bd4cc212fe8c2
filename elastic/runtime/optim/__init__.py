"""Optimizers on a mesh: the part of `elastic.ShardedOptimizer` that needs no framework."""
