"""What the doctor and the profiler share: findings, and how they are printed and saved."""
