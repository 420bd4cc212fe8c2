"""Several ranks of a real framework, held against one plain process."""
