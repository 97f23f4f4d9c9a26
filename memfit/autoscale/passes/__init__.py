"""Rewrites for speed. Each takes a graph and returns a new one with the same results."""
