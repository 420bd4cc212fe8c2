"""A worker's side of snapshots: writing its part of one, and reading one back."""
