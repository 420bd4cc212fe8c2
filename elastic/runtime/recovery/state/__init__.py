"""What a snapshot holds of a script's objects, and how it is loaded back into them."""
