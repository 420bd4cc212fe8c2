"""How nodes agree on who is in a job."""
