"""One file for each way of packing pictures. `table.py` lists them."""
