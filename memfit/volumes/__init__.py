"""Segmentation of volumes. Its classes, losses and scores are those of `segmentation`."""
