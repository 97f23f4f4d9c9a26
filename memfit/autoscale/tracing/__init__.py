"""From Python code to a graph, and the guards that say when that graph still holds."""
