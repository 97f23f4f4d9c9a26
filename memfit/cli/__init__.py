"""Holds the commands and their configuration. No other part of memfit imports Hydra."""
