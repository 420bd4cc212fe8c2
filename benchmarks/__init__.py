"""The benchmarks, each beside its peers. docs/performance.md has the methods and a summary.

`python -m benchmarks` runs them all and writes `results/`. Each also runs alone, as in
`python -m benchmarks.recovery --help`, with its tables on stdout and its progress on stderr.
"""
