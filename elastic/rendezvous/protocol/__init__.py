"""The messages of the rendezvous protocol, and their encoding."""
