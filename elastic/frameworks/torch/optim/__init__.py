"""torch's optimizers on a mesh.

- `sharded.py` is `elastic.ShardedOptimizer`, and `param_shards.py` has the proxies that it steps.
- `plain.py` lets an ordinary optimizer step a sharded model, and `scaler.py` a `GradScaler`.
- `probe.py` tries out what an optimizer's update depends on.
- `step_hooks.py` is the one way to run code around every optimizer's step.
- `state.py` and `sharded_state.py` save and load the two kinds of optimizer.
"""
