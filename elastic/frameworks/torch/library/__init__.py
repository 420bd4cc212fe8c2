"""Groups over the libraries that come with torch: NCCL, XCCL and gloo."""
