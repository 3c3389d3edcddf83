"""Benchmarks: a regression suite, a comparison of two versions, and a race against other libraries."""
