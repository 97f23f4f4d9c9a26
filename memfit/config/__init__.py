"""The keys that all tasks share. Nothing here loads torch or Hydra, so `--help` is quick."""
