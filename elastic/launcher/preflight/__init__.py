"""`elastic-run --check`: a job of its own, whose workers test the nodes.

`cli` launches one `node` worker on each. Rank 0's also runs the `leader`, which has the nodes do
their `probes`, with the partners that `pairing` chooses. `diagnosis` judges, and `table` prints.
"""
