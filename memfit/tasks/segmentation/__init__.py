"""Semantic segmentation gives every pixel a class."""

from memfit.tasks.segmentation.settings import Config as Config

IGNORE = -100
"""This is the label of ignored pixels once a mask is decoded, whatever it is in the files."""
