"""Capture frames for the live page and for videos, in the process that holds the env."""
