"""A node's side of the rendezvous protocol."""
