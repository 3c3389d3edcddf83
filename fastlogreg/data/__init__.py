"""Rows in memory, in a stream or on a cluster, behind one interface of sums."""
