"""`elastic.parallelize` for torch. Start at `parallelize.py`.

`plans` has the built-in plans, and `partitioner` applies a plan with one file for each kind of
parallelism: `tensor`, `sequence`, `experts`, `pipeline` and `fsdp`. `init` fills in the weights.
"""
