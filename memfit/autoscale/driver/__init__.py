"""Chooses a route for a step, caches it, runs it, and tries again if it must."""
