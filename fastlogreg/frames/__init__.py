"""Data frames: reading their columns, and the `Encoder` that turns those into features."""
