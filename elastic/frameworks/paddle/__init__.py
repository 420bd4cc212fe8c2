"""Everything that imports paddle."""
