"""What every task implements, and the work that they share."""
