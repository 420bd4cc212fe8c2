"""What `elastic.parallelize` decides in the same way for every framework."""
