"""The default coordinator, which one of the job's nodes hosts."""
