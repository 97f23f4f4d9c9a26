"""Holds what every task implements, and the work that they share."""
