"""From files to batches: sources, decoding, data sets and the index stream."""
