"""Resumes a script's `DataLoader`, and gives the batches of one process on any number of ranks.

One that is given to `job.steps` is `distributed`, in the `order` of each pass. One that the script
iterates itself gets one of our `iterators`, which the `iterator_watch` matches with a saved one.
"""
