"""Addresses, TLS, the job's token, and the connections that use them."""
