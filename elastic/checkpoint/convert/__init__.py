"""Changing a saved state: rules that rename, cast and fuse, and resharding for a mesh."""
