"""Comparing a cut model with the uncut one, before it trains on an untested plan."""
