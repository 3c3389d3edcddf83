"""Turns what users hand over into a checked `Problem`."""
