"""Pose estimation: the places of an animal's body parts. Whole coordinates are pixel centres."""
