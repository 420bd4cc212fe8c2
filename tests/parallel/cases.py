"""What each rank runs in the tests that are not a plain training."""
