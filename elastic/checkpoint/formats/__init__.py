"""Other programs' checkpoint formats, read and written with no framework installed.

`source.open_source` finds a path's format by looking at it. Each format's module has the three
functions of `source.Format`.
"""
