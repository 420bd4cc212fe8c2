"""`elastic-rendezvous report`: from files of `--events` to one page."""
