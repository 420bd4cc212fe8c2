"""torch's side of `elastic.runtime.grad`."""
