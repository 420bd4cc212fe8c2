"""Keeps a loop's state as it trains, and brings it back after a restart.

Keeping: `tracker` follows a loop's steps and epochs. After each step `decisions` says what is due,
and `controller` does it, with `step_sync`, `snapshotter` and `direct_save`.

Restoring: `resume` starts each loop where the job had got to. `resume_point` finds that place,
`restore` chooses between memory and storage, and `resume_checks` refuses a script that has changed.
`boundaries` gives the code between two loops the state that it ran on the first time.

`context` is what all of them know of the job.
"""
