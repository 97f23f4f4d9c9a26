"""From Python code to a graph, and the guards that say when it still holds."""
