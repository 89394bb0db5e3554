"""Load a trained policy, and run episodes with it."""
