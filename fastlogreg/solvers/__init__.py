"""Optimisers. `choice` picks one; none knows of class labels or of how the user stored X."""
