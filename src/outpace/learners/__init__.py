"""Learners turn rollouts into better weights."""
