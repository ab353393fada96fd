"""Models as denoisers in sigma space, and the samplers and edits that use them."""
