"""What a step reads and leaves behind: the batch, gradients, buffers and generators.

A `Step` holds the model and the loss. Running it yields an `Outcome`, such as the loss 0.7, a
gradient for each weight, and BatchNorm's new statistics. `commit` writes those once they have
proved finite. If they have not, the snapshots put the buffers and the generators back.
"""
