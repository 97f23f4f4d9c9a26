"""Holds what the tasks share: reading images, cropping, augmenting and loading."""
