"""One generation's workers on this node."""
