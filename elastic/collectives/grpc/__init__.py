"""The `grpc` back end: shared memory inside a node, and gRPC between nodes."""
