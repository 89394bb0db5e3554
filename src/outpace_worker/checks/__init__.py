"""Tests and timings of an env, which run in the process that holds it."""
