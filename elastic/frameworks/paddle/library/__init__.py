"""What our groups need of the libraries that come with Paddle: NCCL, BKCL, XCCL and gloo."""
