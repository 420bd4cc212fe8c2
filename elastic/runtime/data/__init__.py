"""The data of `job.steps`: indexed datasets, streams and a script's own loaders."""
