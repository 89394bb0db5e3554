"""Settings: what they are, how they are read, and what they default to."""
