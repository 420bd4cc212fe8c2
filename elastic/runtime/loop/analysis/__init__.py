"""Reads the script's loop, to refuse one whose result a restart or a resize would change.

`variable_flow` follows values through its source. `script_variables` finds variables outside the
state, `unsaved_objects` models and optimizers, `unsaved_iterators` generators of data, and
`criterion_state` what one micro-batch leaves for the next one's loss.
"""
