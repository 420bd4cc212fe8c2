"""Reduces and shards a model's gradients over the mesh, in any framework.

The way of one gradient, from backward to the optimizer's step:

1. Each model has one `GradSync` (`sync.py`), with a `ParamSpec` (`param_spec.py`) for each
   parameter that says which ranks hold it. `forward_backward` tells it when the *passes* of a step
   begin and end. Each backward pass among them is one *round*. If the script calls `backward`
   itself, the framework's hooks tell it the same.
2. Backward writes `p.grad`. A hook hands it at once to a `GradCollector` (`collector.py`), which
   adds it to a flat `Bucket` (`buckets.py`) and leaves `p.grad` empty.
3. When all of a bucket's gradients have come, its `Reducer` starts the collectives while backward
   goes on: a reduce-scatter over the `sharding` axis, and an all-reduce over the other replicas.
4. What happens after the last round depends on the optimizer:
   - For a plain one, `AllReduceGrads` (`collector.py`) puts the whole sum back into `p.grad`.
   - For a `ShardedOptimizer`, `ShardedGradients` (`sharded.py`) keeps only this rank's shard in the
     bucket, and `p.grad` gets a placeholder. `GradientView` (`views.py`) serves what a script does
     with that: norms, scaling, clamping and zeroing.
5. The script may clip. Where a rank has only a part of the model, `ModelNorms` (`model_norms.py`)
   makes its norms those of the whole model, and `model_totals.py` keeps the result right on
   stages that have no gradient.
6. The optimizer steps. A plain one reads `p.grad`. A `ShardedOptimizer` (`elastic.runtime.optim`)
   updates this rank's shards from the buckets, and all-gathers the new weights.

`autograd.py` lists all that this asks of a framework. `elastic.frameworks.*.grad` provides it.
"""
