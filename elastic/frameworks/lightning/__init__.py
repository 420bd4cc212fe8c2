"""Lets Lightning resume after a restart. Importing its modules imports no framework."""
