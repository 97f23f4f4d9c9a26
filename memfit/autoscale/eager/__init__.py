"""Steps that are not traced: the user's code runs as it is."""
