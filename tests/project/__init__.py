"""Tests of the package, its public surface and its benchmarks."""
