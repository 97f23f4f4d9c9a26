"""Decides what to keep, recompute or offload, and each stage's micro-batch.

Say that stage 0 computes `y = exp(x)` and its sum over the batch, and stage 1 reads `y` again:

    keep:       stage 0: exp, sum           stage 1: sub          all of y stays in memory
    recompute:  stage 0: exp, sum           stage 1: exp, sub     one piece of y, and more work
    offload:    stage 0: exp, store, sum    stage 1: load, sub    one piece of y, and two copies

`scheduler.py` returns the fastest schedule that it finds under the limit.
"""
