"""Semantic segmentation: a class for every pixel."""

from memfit.tasks.segmentation.settings import Config as Config

IGNORE = -100
"""The label of ignored pixels once a mask is decoded, whatever it is in the files."""
