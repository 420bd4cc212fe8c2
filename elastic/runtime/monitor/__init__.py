"""A worker's side of hang detection: it reports its progress, and its agent decides."""
