"""`outpace tune`: search settings by wall-clock time. Only `study` imports Optuna."""
