"""Keeps what a script counts in its `Trainer`, callbacks and variables as one process has it.

`counters` replays each micro-batch's changes on every rank, from the formulas of `tracing`.
`attributes` saves the values for a restart, and `tables` those of pandas. `variables` finds those
outside the trainer.
"""
