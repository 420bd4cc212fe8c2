"""A checkpoint's files, on a disk or at a URL."""
