"""`make test-gpu`. CONTRIBUTING.md says how to run it, and how to rehearse it without a GPU."""
