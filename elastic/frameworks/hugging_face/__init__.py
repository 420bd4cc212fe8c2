"""`elastic.attach`: Hugging Face's `Trainer`, with its loop run by `job.steps`."""
