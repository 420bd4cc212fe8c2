"""Paddle's side of `elastic.runtime.grad`, whose docstring follows a gradient through a step.

- `sync.py` hooks a model's backward passes, and `autograd.py` reads and writes its gradients.
- `placeholder.py` is `p.grad` under a `ShardedOptimizer`, and `tracked.py` is `p.grad` of a sharded
  model with a plain optimizer. `values.py` follows the norms that a script takes of either.
- Paddle has no tensor subclasses. So `slots.py` makes `p.grad` return those objects, and
  `calls.py` hands Paddle's calls to them.
"""
