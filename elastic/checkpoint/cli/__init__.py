"""`elastic-ckpt`, which inspects, compares, reshards and converts checkpoints of any format."""
