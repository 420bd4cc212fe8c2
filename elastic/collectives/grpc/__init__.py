"""The `grpc` back end: shared memory inside a node, and gRPC between nodes.

From the top down:

    group           `GrpcGroup`, which stages tensors in `host` memory and runs calls in order
    algorithms      picks one of `rings` or `trees` for a collective; `reduction` is the arithmetic
    ring_links      the channels that an algorithm uses, by distance around the group's ring
    p2p             sends and receives, which `matching` pairs
    diagnosis       finds who is to blame for a timeout or a mismatch
    communicator    one group's addresses, channels and fault
    peers           one process's connections, which all of its groups share
    transport/      the channels themselves
"""
