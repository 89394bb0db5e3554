"""Findings and their display, which the doctor and the profiler share."""
