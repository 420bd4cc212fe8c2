"""Compares a sharded model with the unsharded one, before it trains on an untested plan.

`plan_check` decides when, `trials` runs each layer both ways, and `comparison` names the first
difference. `side_outputs` then guards the real passes.
"""
