"""`outpace profile`: run someone's script beside the probe, and explain what the probe saw."""
