"""`outpace.vector` and `outpace.sb3_vector`."""
