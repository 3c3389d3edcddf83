"""Exact, fast, parallel logistic regression on a CPU."""
