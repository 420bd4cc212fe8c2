"""Implements for torch what `elastic.runtime.review` asks of a framework."""
