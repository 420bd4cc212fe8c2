"""`elastic-rendezvous report`: turns files of `--events` into one HTML page.

`events` reads the files, `history` sorts a job's events into generations and nodes, `goodput` works
out where the time went, and `render` fills in `templates/`, with the chart's data from `timeline`.
"""
