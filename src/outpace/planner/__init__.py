"""Measure the env and the machine, and choose from that how to run."""
