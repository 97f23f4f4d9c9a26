"""Pose estimation finds an animal's body parts. Whole coordinates are pixel centres."""

from memfit.tasks.pose.settings import Config as Config
