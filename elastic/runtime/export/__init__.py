"""Getting a model's whole weights off the mesh, and refusing to save only one rank's part."""
