"""Capture consecutive steps, with what `render()` shows of each, where the env lives."""
