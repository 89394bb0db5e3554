"""A worker process's side of its socket and shared memory."""
