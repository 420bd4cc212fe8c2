"""`elastic.parallelize`: each kind of parallelism is applied to a model from its own file."""
