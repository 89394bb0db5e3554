"""The doctor's and the profiler's findings, and how the tools print and save their results."""
