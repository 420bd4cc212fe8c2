"""`elastic-run --check`: a job of its own, whose workers test the nodes."""
