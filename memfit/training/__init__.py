"""Holds the training loop, and what surrounds it."""
