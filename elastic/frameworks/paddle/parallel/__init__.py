"""`elastic.parallelize` for Paddle. Start at `parallelize.py`.

`plans` has the built-in plan. Each kind of parallelism has a file: `tensor`, `sequence`, `experts`
and `pipeline`. `init` fills in the weights.
"""
