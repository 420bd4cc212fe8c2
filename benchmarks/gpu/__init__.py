"""What snapshots, our loop and a crash cost on one GPU."""
