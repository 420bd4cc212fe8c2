"""Paddle's optimizers on a mesh.

- `sharded.py` is `elastic.ShardedOptimizer`, and `param_shards.py` has the proxies that it steps.
- `plain.py` lets an ordinary optimizer step a sharded model, and `scaler.py` a `GradScaler`.
- `clipping.py` does the work of an optimizer's `grad_clip`, for both kinds.
- `probe.py` tries out what an optimizer's update depends on.
- `step_hooks.py` is the one way to run code around every optimizer's step.
- `state.py` and `accumulators.py` save and load both kinds of optimizer.
"""
