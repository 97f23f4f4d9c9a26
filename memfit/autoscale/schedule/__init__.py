"""What to keep, recompute or offload, and each stage's micro-batch."""
