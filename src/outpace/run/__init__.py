"""What a run keeps: its folder, checkpoints, metrics and summary."""
