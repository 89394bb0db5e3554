"""Collect rollouts: in this process, from workers, or from actors."""
