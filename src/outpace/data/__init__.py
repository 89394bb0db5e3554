"""Rollouts, the replay buffer, returns and normalisers."""
