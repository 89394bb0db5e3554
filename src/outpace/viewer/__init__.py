"""The live page and videos. It reads a run, and never changes one."""
