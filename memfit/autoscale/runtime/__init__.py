"""Replays a schedule."""
