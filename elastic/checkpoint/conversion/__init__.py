"""Changing a saved state: rules that rename, cast and fuse, and plans that lay it over a mesh."""
