"""What our groups need of the libraries that come with torch: NCCL, XCCL and gloo."""
