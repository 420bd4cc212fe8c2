"""What the tests share: clusters, services and scripts to launch."""
