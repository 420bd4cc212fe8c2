"""When to snapshot, commit, save and stop. Nothing here has a socket, a thread or a clock.

`state_machine` has the protocol, `actions` what it asks of a driver, and `schedule` its timing.
The product's driver is `elastic.runtime.recovery.controller`. A second one runs whole jobs under
seeded faults: `tests/unit/runtime/recovery/simulation`.
"""
