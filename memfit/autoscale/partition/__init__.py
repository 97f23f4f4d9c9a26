"""Which values are cut into pieces, and where stages end."""
