"""Read demonstrations, and turn them into rollouts."""
