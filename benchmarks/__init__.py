"""Run from the repository's root, one at a time: `python -m benchmarks.step`."""
