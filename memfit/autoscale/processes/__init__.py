"""One batch, spread over several processes."""
