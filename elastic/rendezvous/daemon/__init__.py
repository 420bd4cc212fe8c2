"""`elastic-rendezvous`: the daemon, its status page, and the commands of an operator."""
