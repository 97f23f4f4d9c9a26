"""Each command takes the checked configuration and the run's folder."""
