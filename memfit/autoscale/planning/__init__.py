"""Chooses micro-batches, and what to keep, recompute or offload, for a budget."""
