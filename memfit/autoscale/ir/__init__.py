"""Values, nodes and graphs."""
