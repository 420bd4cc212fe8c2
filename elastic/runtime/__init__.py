"""A training job as a script sees it. Start at `job.py`, which has `elastic.init` and `Job`.

`data` loads each step's batches, `loop` yields the steps, and `passes` runs them, with `grad` and
`parallel` for the mesh. `recovery` keeps the state, and `monitor` reports progress. None of it
imports a framework: it asks the `backend`.
"""
