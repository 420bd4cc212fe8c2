"""torch's side of `elastic.runtime.review`."""
