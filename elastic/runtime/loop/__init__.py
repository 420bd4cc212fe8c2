"""The loops of `job.steps` and `job.epochs`, as a script sees them.

`control` has their control flow, and `step` what they yield. Their state is kept by
`elastic.runtime.recovery`. `analysis` refuses a loop that a restart or a resize would change.
"""
