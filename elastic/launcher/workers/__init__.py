"""Runs one generation's workers on this node: their variables, their store and their failures."""
