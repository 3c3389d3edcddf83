"""The estimator classes: they validate and delegate."""
