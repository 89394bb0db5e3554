"""Load a trained policy, and play episodes with it."""
