"""Rewrites of a traced graph that change its speed and not its result."""
