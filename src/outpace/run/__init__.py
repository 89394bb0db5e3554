"""What a run stores: its folder, checkpoints, metrics, journal and summary."""
