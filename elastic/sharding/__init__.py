"""How tensors are cut over ranks, and how to get from one cut to another. Pure."""
