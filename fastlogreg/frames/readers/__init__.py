"""Access to the columns of a table, with a reader for each library. `tables.py` chooses among them."""
