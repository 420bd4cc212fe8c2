"""Reading and writing pickles, without importing or running what they name."""
