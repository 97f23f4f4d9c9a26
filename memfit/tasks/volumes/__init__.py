"""Segmentation of volumes. Its classes, losses and scores are those of `segmentation`."""

from memfit.tasks.volumes.settings import Config as Config
