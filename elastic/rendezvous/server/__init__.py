"""Hosting coordinators behind a gRPC server."""
