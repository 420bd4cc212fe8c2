"""Whole jobs, under real launchers."""
