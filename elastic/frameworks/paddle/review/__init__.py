"""Implements for Paddle what `elastic.runtime.review` asks of a framework."""
