"""Optimisers, one a file. They see rows only through `data`."""
