"""Plain gradient accumulation, which `exact=False` allows where no exact plan fits.

A batch of 8 runs as 4 micro-batches of 2, each with a quarter of the loss. BatchNorm then sees 2
samples at a time, and so the plan reads NOT EXACT.
"""
