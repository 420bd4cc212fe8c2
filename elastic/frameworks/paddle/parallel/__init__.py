"""Sharding a Paddle model over the mesh, one file for each kind of parallelism."""
