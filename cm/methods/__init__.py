"""Training methods: a row of `table.py` and a file each, and the losses that they share."""
