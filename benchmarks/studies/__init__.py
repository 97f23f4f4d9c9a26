"""These train on real labelled sets, and report accuracy."""
