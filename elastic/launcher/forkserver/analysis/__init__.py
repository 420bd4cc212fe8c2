"""Reading a script, to tell which of its imports can be done ahead of it."""
