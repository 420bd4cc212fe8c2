"""The decisions about one job's membership. Pure: no socket, thread or clock."""
