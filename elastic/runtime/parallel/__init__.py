"""The framework-independent half of `elastic.parallelize`.

Read `plan` (which module has which role), then `placement` (which rank holds what), then `stages`
and `pipeline`. `check/` tests a plan against the unsharded model. The entry points are in
`frameworks/torch/parallel/parallelize.py` and its Paddle twin.
"""
