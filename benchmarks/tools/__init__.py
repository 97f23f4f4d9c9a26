"""Other people's training commands, each in its own environment, with and without memfit run."""
