"""A worker's side of hang detection."""
