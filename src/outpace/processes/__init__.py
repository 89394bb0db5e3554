"""Start, supervise and end processes. Nothing here knows about RL."""
