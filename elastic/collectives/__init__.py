"""Collective operations that fail at once, and name the rank that is to blame.

`group.Group` is the interface, and `world.World` makes a rank's groups. There are two back ends:
`grpc/` is our own, for host memory, and `vendor/` wraps a framework's NCCL, XCCL, BKCL or gloo.
Both use `faults` to fail a whole group.
"""
