"""Volumes are segmented with the classes, losses and scores of `segmentation`."""

from memfit.tasks.volumes.settings import Config as Config
