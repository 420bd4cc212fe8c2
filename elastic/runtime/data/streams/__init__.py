"""Data that is read in order, through a fixed number of shards whose positions are saved."""
