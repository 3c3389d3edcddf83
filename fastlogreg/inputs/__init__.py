"""Checks of what users hand over. `batch.check_batch` is the way in for every entry point."""
