"""`outpace doctor`: what limits an env's training, and its bugs."""
