"""The ways of running a step. Each gives the plain step's result."""
