"""Steps optimizers on a mesh: what `elastic.frameworks.*.optim` have in common.

- `sharded.py` is the step of `elastic.ShardedOptimizer`.
- `param_shards.py` says which part of a parameter a rank updates.
- `probe.py` finds out whether an optimizer may step only a part of a model.
"""
