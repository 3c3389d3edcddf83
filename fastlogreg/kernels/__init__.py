"""Compiled loops over arrays and scalars. Nothing here sees a Python object."""
