"""Worker processes, seen from the trainer: starting, supervising and ending them."""
