"""Runs a schedule on real tensors.

For a batch of 8 and a micro-batch of 2, a `Program` runs its first stage four times. It adds up
BatchNorm's statistics as it goes, and keeps or offloads each piece that a later stage reads. Then
it runs the next stage in the same way.
"""
