"""Memory, speed and collectives, and torch's private names."""
