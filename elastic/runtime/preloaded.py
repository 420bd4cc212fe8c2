"""What a job imports on first use, for the fork server to import ahead of its workers."""

import importlib

# Ours first, since it sets variables that gRPC reads.
for _name in ("elastic.collectives.grpc.transport.stream", "grpc._channel", "grpc._server"):
    importlib.import_module(_name)
importlib.import_module("elastic.runtime.job")
