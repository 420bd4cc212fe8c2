"""How tensors are sharded over ranks, and how to get from one sharding to another. It does no I/O.

box         a rectangular part of a tensor, and its place in a buffer
grid        ranks arranged along named axes
layout      how one tensor is sharded over a grid
planner     which copies fill the wanted boxes from the shards that exist
spmd        what operations such as concat and reshape do to layouts
partition   parameters into buckets, and layers into pipeline stages
"""
