"""Experience that is kept for reuse, in memory and in the run's folder."""
